import pytest

from rayresume.storage.atomic import atomic_write, remove_abandoned
from rayresume.storage.names import temporary_name


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"new"]


def test_only_the_files_of_dead_writers_are_removed(tmp_path):
    (tmp_path / temporary_name()).touch()
    with atomic_write(tmp_path / "a") as file:
        remove_abandoned(tmp_path)
        assert [str(path) for path in tmp_path.iterdir()] == [file.name]
