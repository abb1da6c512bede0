"""`cases.jsonl`: model-composed and model-labelled texts, in the formats that the programs print.

Figures are invented. Several kinds or causes mean that any of them is right.
"""

import json
import re
from pathlib import Path

CASES = {
    case["id"]: case
    for case in map(
        json.loads, Path(__file__).with_name("cases.jsonl").read_text("utf-8").split("\n")[:-1]
    )
}


def text_of(*ids):
    return "\n".join(CASES[id]["text"] for id in ids)


def codes(result):
    return [finding.code for finding in result.findings]


def mistakes(explanation, expect):
    """What differs from the labels; empty if nothing does."""
    wrong = {}
    kinds = expect["kind"] if isinstance(expect["kind"], list) else [expect["kind"]]
    if explanation.kind not in kinds:
        wrong["kind"] = explanation.kind
    if kinds != ["none"] and explanation.origin != expect["origin"]:
        wrong["origin"] = explanation.origin
    if kinds == ["none"] and explanation.findings:
        wrong["findings"] = codes(explanation)
    if "bad-allocator-setting" in codes(explanation):
        wrong["findings"] = codes(explanation)
    for name in explanation.facts.keys() | expect["facts"].keys():
        if abs(explanation.facts.get(name, -9) - expect["facts"].get(name, -9)) > 2:
            wrong[name] = explanation.facts.get(name)
    if "causes" in expect and not set(explanation.causes[:1]) & set(expect["causes"]):
        wrong["causes"] = explanation.causes
    return wrong


def wrong_words(explanation, case):
    """The case's patterns that the card's text does not obey."""
    text = str(explanation)
    says = {key: bool(re.search(case[key], text)) for key in case if key.startswith("must_")}
    return [case[key] for key, is_said in says.items() if is_said != (key == "must_say")]
