"""A directory that has served one unit is as good as new for the next."""

import os
import shutil
from pathlib import Path

import pytest

from skerry.node.units.spare_directories import SpareDirectories


@pytest.fixture
def spares(tmp_path):
    return SpareDirectories(str(tmp_path / "units"))


def test_the_same_directory_comes_back_empty_under_another_name(spares):
    first = Path(spares.take())
    (first / "result.json").write_text("1")
    held = os.open(first, os.O_RDONLY)  # Or a new directory could get the same inode.
    spares.give_back(str(first))
    assert not first.exists()
    second = Path(spares.take())
    is_same = os.path.samestat(os.fstat(held), second.stat())
    os.close(held)
    assert (is_same, list(second.iterdir()), first.exists()) == (True, [], False)
    assert spares.take() != str(second)


def put_a_link_in_its_place(path, outside):
    path.rmdir()
    path.symlink_to(outside)


@pytest.mark.parametrize(
    "meddle",
    [
        pytest.param(lambda path, _: (path / "a" / "b").mkdir(parents=True), id="subdirectory"),
        pytest.param(lambda path, outside: (path / "a").symlink_to(outside), id="link-inside"),
        pytest.param(lambda path, _: path.chmod(0o777), id="opened-up"),
        pytest.param(lambda path, _: path.rmdir(), id="removed"),
        pytest.param(lambda path, _: shutil.rmtree(path.parent), id="parent-removed"),
        put_a_link_in_its_place,
    ],
)
def test_nothing_that_a_unit_does_to_it_reaches_the_next_or_costs_a_file(spares, tmp_path, meddle):
    (outside := tmp_path / "outside").mkdir(0o700)
    (outside / "kept").touch()
    meddle(Path(first := spares.take()), outside)
    spares.give_back(first)
    second = Path(spares.take())
    assert (second.lstat().st_mode, list(second.iterdir())) == (0o40700, [])
    assert [each for each in second.parent.iterdir() if not each.is_symlink()] == [second]
    assert (outside / "kept").exists()


def test_a_spare_that_was_deleted_meanwhile_is_made_anew(spares, tmp_path):
    spares.give_back(spares.take())
    shutil.rmtree(tmp_path / "units")
    assert os.listdir(spares.take()) == []
