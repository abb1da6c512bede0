"""Colab's path, on its pinned packages, with stand-ins for its callbacks and its output frame."""

import contextlib
import json
import re

import pytest
from playwright.sync_api import expect

from tests.rigs.lab import new_page
from tests.rigs.notebook import WIDGET, Notebook

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

AS_COLAB = """
    import sys, types
    type(get_ipython()).__module__ = 'google.colab._shell'
    callbacks = {}
    output = sys.modules['google.colab.output'] = types.ModuleType('output')
    output.register_callback = callbacks.__setitem__
"""
FRAME = """<script>window.google = { colab: { kernel: { accessAllowed: %s,
    invokeFunction: (name, values) => invoke(name, values) } } }</script>"""


@pytest.fixture
def colab(colab_python, tmp_path):
    with contextlib.closing(Notebook(tmp_path, python=colab_python)) as notebook:
        notebook.run(AS_COLAB)
        yield notebook


@pytest.fixture
def frame(chromium, colab):
    """Shows an output's HTML, live or as a saved notebook does."""

    def invoke(name, values):
        return {
            "data": {"application/json": colab.evaluate(f"callbacks[{name!r}](*{values}).data")}
        }

    def show(html, is_live=True):
        page.set_content(FRAME % json.dumps(is_live) + html)
        return page

    with new_page(chromium) as page:
        page.expose_function("invoke", invoke)
        yield show


def test_a_button_calls_back_and_a_saved_output_has_none(colab, frame):
    cell = colab.run("images = b'x' * (150 << 20)  # </script><i>")
    assert not any(WIDGET in shown["data"] for shown in cell.of_type("display_data"))
    expect(frame(cell.html, is_live=False).get_by_role("button")).to_have_count(0)

    page = frame(cell.html)
    page.get_by_role("button", name="Delete images").dblclick()
    assert colab.evaluate("'images' in globals()")
    page.get_by_role("button", name="Yes, delete").click()

    expect(page.get_by_role("status")).to_contain_text(re.compile(r"Returned 1[45]\d MiB"))
    expect(page.get_by_role("button", name="Delete images")).to_be_disabled()
    assert not colab.evaluate("'images' in globals()")


def test_a_button_is_turned_off_when_its_variable_is_replaced(colab, frame):
    colab.run("images = b'x' * (150 << 20)")

    [update] = colab.run("images = 1").of_type("update_display_data")

    expect(frame(update["data"]["text/html"]).get_by_role("button")).to_be_disabled()
