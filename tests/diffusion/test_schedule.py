import pytest

from fastdiff import InputError, Schedule


def test_the_papers_levels():
    assert Schedule.uniform(10).levels == list(range(99, 1000, 100))
    assert Schedule.non_uniform(10).levels == [0, 199, 399, 599, 699, 799, 849, 899, 949, 999]


@pytest.mark.parametrize("name", ["uniform", "non-uniform"])
def test_any_count_gives_exactly_that_many_levels_up_to_the_top(name):
    for steps in range(1, 1001):
        levels = Schedule.from_name(name, steps).levels
        assert (len(set(levels)), levels[-1]) == (steps, 999)


def test_two_fifths_of_the_non_uniform_levels_lie_below_the_knee():
    for steps in (5, 20, 50, 100, 500):
        assert sum(level < 699 for level in Schedule.non_uniform(steps).levels) == steps * 2 // 5


def test_a_subset_has_trained_levels_only_and_the_top_one():
    schedule = Schedule.non_uniform(10)
    for steps in range(1, 11):
        levels = schedule.select_subset(steps).levels
        assert len(levels) == steps and levels[-1] == 999 and set(levels) <= set(schedule.levels)
    with pytest.raises(InputError, match="1 to 10"):
        schedule.select_subset(11)


@pytest.mark.parametrize("levels", [[], [-1], [1000], [5, 5]])
def test_bad_levels_are_rejected(levels):
    with pytest.raises(InputError, match="levels"):
        Schedule(levels)


@pytest.mark.parametrize("count", [1, 2, 3, 10, 37])
def test_custom_betas_give_valid_levels_at_every_count(count):
    for steps in range(1, count + 1):
        for make in (Schedule.uniform, Schedule.non_uniform):
            schedule = make(steps, [0.25] * count)
            assert (len(schedule), schedule.levels[-1]) == (steps, count - 1)
    assert schedule.select_subset(1).alpha2 == pytest.approx([0.75 ** (level + 1) for level in range(count)])
    assert schedule != Schedule(schedule.levels)


@pytest.mark.parametrize(
    "betas", [[], [0, 0.1], [1e-9], [1.5], [float("nan")], [[0.1]], "cosine", [0.99] * 99]
)
def test_impossible_betas_are_rejected(betas):
    with pytest.raises(InputError, match="betas"):
        Schedule([0], betas)
