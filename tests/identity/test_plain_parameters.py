"""The form in which a saved run holds a parameter. A resumed run compares it, so it is fixed."""

from rlmesh._identity.provenance import plain


def test_a_list_is_kept_up_to_200_items_and_is_a_digest_beyond():
    assert plain(list(range(200))) == list(range(200))
    assert plain(list(range(201))).startswith("digest ")


def test_a_container_below_six_levels_is_the_name_of_its_class():
    assert plain([[[[[[1]]]]]]) == [[[[[[1]]]]]]
    assert plain([[[[[[[1]]]]]]]) == [[[[[["builtins:list"]]]]]]
