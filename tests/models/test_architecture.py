import pytest


def test_a_flat_list_of_anchors_is_dealt_by_area_and_heads_keep_their_counts(zoo):
    sizes = [(side, side) for side in (5, 1, 4, 2, 3)]
    assert zoo.architecture.adapted(anchors=sizes).spec.anchors == (((4, 4), (5, 5)), ((1, 1), (2, 2), (3, 3)))


def test_another_number_of_anchors_is_shared_equally(zoo):
    assert zoo.architecture.adapted(anchors=[(9, 9), (2, 2)]).spec.anchors == (((9, 9),), ((2, 2),))
    with pytest.raises(ValueError, match="3 sizes, which 2 heads cannot share"):
        zoo.architecture.adapted(anchors=[(1, 1), (2, 2), (3, 3)])
