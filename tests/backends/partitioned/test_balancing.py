import pytest

from gpukmeans.backends.partitioned.balancing import distribute_chunks, group_count, rebalance


def test_chunks_move_only_to_even_out_the_load():
    sizes, threads = [5, 5, 5, 5], {"a": 1, "b": 1}
    assert distribute_chunks(sizes, ["a", "b", "b", "a"], threads) == {"a": [0, 3], "b": [1, 2]}
    assert distribute_chunks(sizes, ["a", "a", "a", ""], threads) == {"a": [0, 1], "b": [2, 3]}
    assert distribute_chunks(sizes, ["a"] * 4, {"a": 1, "b": 3}) == {"a": [0], "b": [1, 2, 3]}


def test_chunks_that_have_a_worker_each_stay_there_although_others_are_idle():
    assert distribute_chunks([5, 5], "hg", dict.fromkeys("abcdefgh", 4)) == {"h": [0], "g": [1]}


def test_a_chunk_does_not_move_to_a_worker_that_would_take_longer_over_it():
    assert distribute_chunks([5] * 4, [""] * 4, {"a": 1, "b": 16}) == {"b": [0, 1, 2, 3]}


def test_small_chunks_make_way_for_a_large_one():
    assert distribute_chunks([2, 2, 9], "aaa", {"a": 1, "b": 1}) == {"a": [2], "b": [0, 1]}


def test_a_new_worker_gets_its_share_and_the_other_chunks_stay_with_their_caches():
    layout, copies = {"a": [0, 1, 2], "b": [3, 4, 5]}, ["b"] * 6
    found = rebalance(layout, [5] * 6, copies, dict.fromkeys("abc", 1))
    assert found == {"a": [0, 1], "b": [3, 4], "c": [2, 5]}


def test_nothing_moves_for_a_small_gain():
    layout = {"a": list(range(100))}
    assert rebalance(layout, [5] * 100, ["a"] * 100, {"a": 19, "b": 1}) == layout


def test_the_chunks_of_a_worker_that_left_stay_where_dask_put_them():
    layout = {"a": [0], "b": [1], "c": [2, 3]}
    assert rebalance(layout, [5] * 4, "abba", {"a": 1, "b": 1}) == {"a": [0, 3], "b": [1, 2]}


@pytest.mark.parametrize(
    ("at_least", "threads", "expected"), [(1, 16, 1), (3, 4, 4), (5, 16, 8), (5, 4, 8), (3, 1, 3)]
)
def test_groups_split_the_threads_equally(at_least, threads, expected):
    assert group_count(at_least, threads) == expected
