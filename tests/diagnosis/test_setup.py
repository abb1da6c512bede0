"""Edits of the statements that made what failed."""

from nbmem.diagnosis.oom.setup import Setup


def test_an_images_side_changes_in_its_mask_too_and_not_in_a_count():
    statements = [
        "x = torch.randn(512, 3, 512, 512)",
        "m = torch.ones(512, 512)",
        "torch.ones(512)",
    ]

    changed = Setup.of(statements).with_size("side", 512, 352, slice(-2, None))

    assert [edit.new for edit in changed.edits] == [
        "x = torch.randn(512, 3, 352, 352)",
        "m = torch.ones(352, 352)",
    ]
