"""Replacing a file."""

import errno
import os
import stat
import struct
from unittest import mock

import pytest

from wholestore.filesystem import make_durable, replacing


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o440])
def test_a_replaced_file_keeps_its_mode_also_through_a_link(tmp_path, mode):
    path, link = tmp_path / "file", tmp_path / "link"
    path.write_text("old")
    path.chmod(mode)
    link.symlink_to(path)
    with replacing(link) as draft:
        assert mode_of(draft) == 0o600
        draft.write_text("new")
    assert (path.read_text(), mode_of(path), link.is_symlink()) == ("new", mode, True)


def test_a_new_file_is_like_any_other_and_a_failure_leaves_the_old(tmp_path):
    (tmp_path / "plain").write_text("")
    with replacing(path := tmp_path / "new") as draft:
        draft.write_text("first")
    with pytest.raises(KeyError), replacing(path):
        raise KeyError
    assert (path.read_text(), mode_of(path)) == ("first", mode_of(tmp_path / "plain"))
    assert len(os.listdir(tmp_path)) == 2


def test_an_access_list_is_kept(tmp_path):
    (path := tmp_path / "file").touch()
    entries = [(1, 6, -1), (2, 4, os.getuid()), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", listed)
    except OSError:
        pytest.skip("the file system has no access lists")
    with replacing(path):
        pass
    assert os.getxattr(path, "system.posix_acl_access") == listed


def test_only_a_folder_may_refuse_to_be_synced(tmp_path):
    (tmp_path / "file").touch()
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.EINVAL, "refused")):
        make_durable(tmp_path)
        with pytest.raises(OSError, match="refused"):
            make_durable(tmp_path / "file")
    failing = mock.patch.object(os, "fsync", side_effect=OSError(errno.EIO, "failed"))
    with failing, pytest.raises(OSError, match="failed"):
        make_durable(tmp_path)
