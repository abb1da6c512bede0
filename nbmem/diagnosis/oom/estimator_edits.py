"""Edits by which scikit-learn needs less RAM. Each is given the RAM that is available."""

import ast
import math

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.oom import Statement
from nbmem.model.sizes import MIB

_NEIGHBOURS = "from sklearn.neighbors import kneighbors_graph"
_BYTES_FOR_A_PAIR = 48  # a kernel matrix, its centred copy and a solver's workspace


def in_smaller_chunks(setup: Setup, statement: Statement, available: int) -> Setup:
    size = max(8, min(256, available // MIB // 8))
    return setup.before(f"import sklearn\nsklearn.set_config(working_memory={size})")


def with_connectivity(setup: Setup, statement: Statement, available: int) -> Setup | None:
    graph = "lambda X: kneighbors_graph(X, 10)"
    changed = setup.with_keywords("AgglomerativeClustering", connectivity=graph)
    return changed and changed.before(_NEIGHBOURS)


def nearest_only(setup: Setup, statement: Statement, available: int) -> Setup | None:
    names = r"cosine_similarity|cosine_distances|euclidean_distances|pairwise_distances"
    call = rewrites.call_of(statement.text, names)
    if not call or len({*map(ast.unparse, call.args)}) != 1:
        return None
    name, data = rewrites.last_name(call.func), ast.unparse(call.args[0])
    given = [ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg == "metric"]
    metric = given[0] if given else '"cosine"' if "cosine" in name else '"euclidean"'
    graph = f'kneighbors_graph({data}, 50, mode="distance", metric={metric})'
    if name == "cosine_similarity":
        graph = f"(lambda near: near.sign() - near)({graph})"
    changed = setup.at(
        statement.text, lambda t: rewrites.with_call_replaced(t, names, lambda _: graph)
    )
    return changed and in_smaller_chunks(changed.before(_NEIGHBOURS), statement, available)


def lower_degree(setup: Setup, statement: Statement, available: int) -> Setup | None:
    def rewrite(text: str) -> str | None:
        call = rewrites.call_of(text, "PolynomialFeatures")
        degrees = _degree_of(call) if call else []
        degree = getattr(degrees[0], "value", 0) if degrees else 0
        if type(degree) is not int or degree < 3:
            return None
        return rewrites.with_numbers(text, _degree_of, degree, 2)

    return setup.changed(rewrite)


def _degree_of(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call) and rewrites.last_name(node.func) == "PolynomialFeatures":
        return [*node.args[:1], *(k.value for k in node.keywords if k.arg == "degree")]
    return []


def fitted_on_sample(setup: Setup, statement: Statement, available: int) -> Setup | None:
    call = rewrites.call_of(statement.text, "fit|fit_transform|fit_predict")
    rows = max((operand.shape[0] for operand in statement.operands), default=0)
    # A keyword, such as `y=` or `sample_weight=`, would keep all its rows.
    if not call or not call.args or call.keywords or not rows:
        return None
    estimator, _, method = ast.unparse(call.func).rpartition(".")
    then, pairs = method.partition("_")[2], available // _BYTES_FOR_A_PAIR
    # Applying the fitted estimator pairs every row with every row of the sample.
    count = rewrites.round_down(min(math.isqrt(pairs), pairs * 2 // rows if then else rows))
    if count >= rows or count < 100:
        return None
    data = list(map(ast.unparse, call.args))
    sample = f"resample({', '.join(data)}, n_samples={count}, replace=False, random_state=0)"
    new = f"{estimator}.fit({'*' * (len(data) > 1)}{sample})" + f".{then}({data[0]})" * bool(then)
    changed = setup.at(
        statement.text, lambda text: rewrites.with_call_replaced(text, method, lambda _: new)
    )
    return changed and changed.before("from sklearn.utils import resample")


def as_optics(setup: Setup, statement: Statement, available: int) -> Setup | None:
    def rewrite(text: str) -> str | None:
        if not (call := rewrites.call_of(text, "DBSCAN")):
            return None
        given = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
        eps = given.pop("eps", ast.unparse(call.args[0]) if call.args else "0.5")
        rest = "".join(f", {name}={value}" for name, value in given.items())
        new = f'OPTICS(max_eps={eps}, cluster_method="dbscan"{rest})'
        return None if None in given else rewrites.with_call_replaced(text, "DBSCAN", lambda _: new)

    changed = setup.changed(rewrite)
    return changed and changed.before("from sklearn.cluster import OPTICS")
