"""Arrays that are nearly all zeros: one-hot columns, and a sparse matrix made dense."""

import ast
import re

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.findings import Finding, Remedy
from nbmem.model.message import Array
from nbmem.model.oom import Statement

_ONE_HOT = re.compile(r"get_dummies|one_?hot|to_categorical|label_binarize", re.I)
_ROWS_OF_IDENTITY = re.compile(r"\b(eye|identity)\(.*\)\[")
_ENCODERS = r"OneHotEncoder|(Multi)?LabelBinarizer|label_binarize"
_DENSE_ONLY = re.compile(
    r"Gaussian|HistGradient|Discriminant|Agglomerative|torch\.|DataFrame|epochs="
)
_BYTES_FOR_A_CELL = 24  # the array, and the copies that an estimator makes of it
_SPARSE_DUMMIES = """\
import sklearn.preprocessing
def sparse_dummies(texts, separator):
    encoder = sklearn.preprocessing.MultiLabelBinarizer(sparse_output=True)
    ones = encoder.fit_transform(t.split(separator) if type(t) is str else [] for t in texts)
    return pd.DataFrame.sparse.from_spmatrix(ones, texts.index, encoder.classes_)"""


def dense_one_hot(
    statement: Statement, setup: Setup, array: Array | None, requested: int | None, room: int
) -> Finding | None:
    size = ""
    if array and len(array.shape) == 2:
        size = f" It has {array.shape[0]:,} × {array.shape[1]:,} cells."
    entered = (*statement.classes, *statement.callees)
    is_encoder = any(re.fullmatch(_ENCODERS, name) for name in entered)
    if not is_encoder and any("toarray" in n or "todense" in n for n in statement.callees):
        remedies = _without_zeros(statement, setup, requested, room)
        title, evidence = "A sparse matrix is being made dense", f"Every zero takes room too.{size}"
    elif is_encoder or _is_one_hot(statement):
        sparse = (
            setup.with_keywords(_ENCODERS, sparse_output=True)
            if is_encoder
            else _sparse_dummies(statement, setup)
        )
        text = "Keep it sparse." if sparse else "Keep the integer codes, or use a sparse matrix."
        remedies = (rewrites.draft(text, sparse.edits if sparse else (), requested),)
        title = "A dense one-hot array is nearly all zeros"
        evidence = (
            f"Each distinct value gets a column; one with IDs or free text has thousands.{size}"
        )
    else:
        return None
    return Finding("dense-one-hot", title, (evidence,), remedies, "error")


def _is_one_hot(statement: Statement) -> bool:
    """A function written in C leaves no frame, so then only the statement's own calls tell."""
    if any(map(_ONE_HOT.search, statement.callees)) or _ROWS_OF_IDENTITY.search(statement.text):
        return True
    return not statement.callees and "one_hot" in statement.calls


def _sparse_dummies(statement: Statement, setup: Setup) -> Setup | None:
    text = statement.text
    call = rewrites.call_of(text, "get_dummies|eye|identity")
    owner, _, name = ast.unparse(call.func).rpartition(".") if call else ("", "", "")
    if call and name != "get_dummies":
        if owner not in ("np", "numpy") or len(call.args) != 1:
            return None
        new = f'scipy.sparse.eye({ast.unparse(call.args[0])}, format="csr")'
        changed = setup.at(text, lambda t: rewrites.with_call_replaced(t, name, lambda _: new))
        return changed and changed.before("import scipy.sparse")
    if call and owner.endswith(".str"):  # this one has no sparse form
        given = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "sep")]
        separator = ast.unparse(given[0]) if given else '"|"'
        new = f"sparse_dummies({owner.removesuffix('.str')}, {separator})"
        changed = setup.at(text, lambda t: rewrites.with_call_replaced(t, name, lambda _: new))
        return changed and changed.before(_SPARSE_DUMMIES)
    match rewrites.call_of(text, "astype"):  # which would make it dense again
        case ast.Call(ast.Attribute(inner), [dtype]) if call and ast.dump(inner) == ast.dump(call):
            keywords = {"sparse": True, "dtype": ast.unparse(dtype)}
            bare = rewrites.with_call_replaced(text, "astype", lambda _: ast.unparse(inner)) or ""
            return setup.at(text, lambda _: rewrites.with_keywords(bare, name, keywords))
    return setup.with_keywords("get_dummies", sparse=True)


def _without_zeros(
    statement: Statement, setup: Setup, requested: int | None, room: int
) -> tuple[Remedy, ...]:
    code, count = re.subn(r"\.to(array|dense)\(\)", "", statement.text)
    taker = _taker_of_dense(statement.text)
    if taker.endswith("DataFrame"):
        code = code.replace(f"{taker}(", f"{taker}.sparse.from_spmatrix(", 1)
    text = "Keep it sparse; scikit-learn and XGBoost accept that."
    text = text if count else "This call needs it dense: give it fewer columns or distinct values."
    sparse = rewrites.edit(text, statement.text, code if count else None, requested)
    rows, columns = statement.inner_shape if len(statement.inner_shape) == 2 else (1, 0)
    words = rewrites.round_down(room // _BYTES_FOR_A_CELL // rows)
    fewer = setup.with_keywords("(Count|Tfidf)Vectorizer", max_features=words)
    if not fewer or not 50 <= words < columns:
        return (sparse,)
    text, cost = f"Keep the {words:,} commonest words.", "changes the results"
    narrow = rewrites.draft(text, fewer.edits, None, cost)
    # Whoever hands a call a dense array has often found that it takes no other.
    is_dense_needed = not count or (taker and not taker.endswith("DataFrame"))
    is_dense_needed = is_dense_needed or any(map(_DENSE_ONLY.search, statement.later))
    return (narrow, sparse) if is_dense_needed else (sparse, narrow)


def _taker_of_dense(statement: str) -> str:
    """Returns the function that the dense array is passed to."""
    tree = rewrites.parse(statement)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Call):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            if any(ast.unparse(a).endswith((".toarray()", ".todense()")) for a in arguments):
                return ast.unparse(node.func)
    return ""
