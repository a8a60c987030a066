"""The cache returns only what this user or root stored under the same name."""

import os
from pathlib import Path

import pytest

from cmcformula.kernels import disk_cache

posix_only = pytest.mark.skipif(os.name != "posix", reason="checks POSIX owners and modes")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "missing" / "parent"))
    assert disk_cache.write_entry("code.o", b"code")
    return tmp_path / "missing" / "parent" / "cmcformula"


def test_renamed_file_is_rejected(cache_directory):
    (cache_directory / "code.o").copy(cache_directory / "other.o")
    assert (disk_cache.read_entry("code.o"), disk_cache.read_entry("other.o")) == (b"code", None)


@posix_only
@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777], ids=oct)
@pytest.mark.parametrize("name", [".", "code.o"])
def test_path_writable_by_others_is_rejected(cache_directory, name, mode):
    (cache_directory / name).chmod(mode)
    assert disk_cache.read_entry("code.o") is None
    # A writable file is replaced; a writable directory is not used.
    assert disk_cache.write_entry("code.o", b"new") == (name == "code.o")
    assert disk_cache.read_entry("code.o") == (b"new" if name == "code.o" else None)


@posix_only
@pytest.mark.parametrize(("owner", "expected"), [(0, b"code"), (1000, b"code"), (1001, None)])
@pytest.mark.parametrize("name", [".", "code.o"])
def test_owner_must_be_user_or_root(cache_directory, monkeypatch, name, owner, expected):
    inode, stat_path, stat_descriptor = (cache_directory / name).stat().st_ino, Path.stat, os.fstat

    def replace_owner(status):
        return os.stat_result((*status[:4], owner if status.st_ino == inode else 1000, *status[5:]))

    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: 1000)
        patch.setattr(os, "fstat", lambda descriptor: replace_owner(stat_descriptor(descriptor)))
        patch.setattr(Path, "stat", lambda path: replace_owner(stat_path(path)))
        actual = disk_cache.read_entry("code.o")
    assert actual == expected


@posix_only
@pytest.mark.parametrize("umask", [0o000, 0o002, 0o022], ids=oct)
def test_files_are_trusted_and_readable_under_a_permissive_umask(tmp_path, monkeypatch, umask):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    previous_umask = os.umask(umask)
    try:
        assert disk_cache.write_entry("code.o", b"code")
    finally:
        os.umask(previous_umask)
    assert disk_cache.read_entry("code.o") == b"code"
    assert (tmp_path / "cmcformula" / "code.o").stat().st_mode & 0o777 == 0o644


def test_read_only_package_is_cached_in_user_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setattr(disk_cache, "__file__", str(tmp_path / "file" / "store.py"))
    monkeypatch.setattr(disk_cache, "user_cache_path", lambda name: tmp_path / name)
    assert disk_cache.write_entry("code.o", b"code")
    assert disk_cache.read_entry("code.o") == b"code"
    assert os.listdir(tmp_path / "cmcformula") == ["code.o"]
