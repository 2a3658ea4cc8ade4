import doctest

from explorer.execute.nvfuser import loops


def test_the_worked_example_is_true():
    failed, attempted = doctest.testmod(loops)
    assert attempted and not failed
