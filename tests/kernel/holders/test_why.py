"""`%nbmem why`: every path, as one would type it."""

import pytest


def test_every_path_is_given_and_can_be_typed(nb):
    nb.run("""
        import collections
        class Slotted:
            __slots__ = ['data']
        class Trainer:
            cache = {}
        def remember(value):
            return lambda: value

        a = np.ones(10**7)
        results = {'a': a, ('fold', 2): [0, a], 'other': np.ones(10**7)}
        trainer = Trainer(); trainer.state = Slotted(); trainer.state.data = a
        Trainer.cache[3] = a
        recall, recent = remember(a), collections.deque([None, a])
    """)
    count = nb.run("a").reply["execution_count"]

    paths = nb.why("a")

    assert set(paths) >= {
        "a",
        f"Out[{count}]",
        "results['a']",
        "results[('fold', 2)][1]",
        "trainer.state.data",
        "Trainer.cache[3]",
        "recall.__closure__[0].cell_contents",
        "recent[1]",
    }
    assert all(nb.evaluate(f"{path} is a") for path in paths)
    assert paths[f"Out[{count}]"]["kind"] == "output"
    assert all(path["frees"] == 0 and path["ram"] >= 80_000_000 for path in paths.values())


def test_a_view_and_its_base_keep_each_other_listed(nb):
    nb.run("base = np.ones(10**7); head = base[:5]; other = np.ones(10**7)")

    assert set(nb.why("base")) == set(nb.why("head")) == {"base", "head"}
    assert nb.why("other")["other"]["frees"] >= 80_000_000


def test_a_local_of_a_failed_function_is_named_with_its_cell(nb):
    nb.run("data = np.ones(10**7)\ndef fit(batch):\n    state = {'x': batch}\n    1 / 0")
    count = nb.run("fit(data)", check=False).reply["execution_count"]

    paths = nb.why("data")

    assert set(paths) == {
        "data",
        f"local `batch` of `fit()` in the error from cell {count}",
        f"local `state['x']` of `fit()` in the error from cell {count}",
    }


def test_many_parts_are_given_as_their_container(nb):
    nb.run("parts = [np.ones(10**6) for _ in range(10)]; backup = {'all': list(parts)}")

    assert set(nb.why("parts")) == {"parts", "backup['all']"}


def test_a_path_and_a_deleted_name_can_be_asked_about(nb):
    nb.run("big = np.ones(10**7); results = {'a b': big}")
    assert "`big`" in nb.run("%nbmem why results['a b']").text

    nb.run("del big")
    assert set(nb.why("big")) == {"results['a b']"}

    nb.run("results.clear()")
    assert "Nothing holds" in nb.run("%nbmem why big").text


def test_a_library_that_holds_it_is_named(nb):
    nb.run("import json; json.stash = {'x': (a := np.ones(10**6))}")

    paths = nb.why("a")
    nb.run("del json.stash")

    assert paths["json.stash['x']"]["kind"] == "module"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("modle", "no variable named 'modle'; did you mean 'model'?"),
        ("model.lazy", "model.lazy is not a stored attribute"),
        ("queue[0]", "queue[0] is not a stored attribute or item"),
        (f"queue[{10**30}]", "is not a stored attribute or item"),
        ("model.fit()", "is not a name, or a path"),
        ("model[", "is not a name, or a path"),
    ],
)
def test_what_cannot_be_looked_up_is_refused(nb, name, message):
    nb.run("class Model:\n    lazy = property(lambda self: print('ran'))\nmodel = Model()")
    nb.run("import collections; queue = collections.deque()")

    cell = nb.run(f"%nbmem why {name}", check=False)

    assert not cell.ok
    assert message in cell.printed
    assert "ran" not in cell.printed


def test_names_stay_text_in_html(nb):
    nb.run("a = np.ones(10**6); d = {'<img src=x>': a}")

    assert "<img" not in nb.run("%nbmem why a").html
