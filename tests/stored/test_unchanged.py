"""The stored formats stand for what users hold, so they are never written again, and never edited."""

import hashlib
from pathlib import Path

import pytest

from builders import snapshot

DIGESTS = {
    "format1": "ae2ecd5bca7acd2390075187e69e395e6f795af6b3c04beea276b359dce10a10",
    "format2": "26d573f0c6402be1da29cf6b99a292ee6e58d155675d49d8ea049a0c4c735f8d",
}


def folder_digest(folder):
    """Hash every file's name and bytes. It uses none of melapath's digests, which may change."""
    files = sorted((name.as_posix(), content) for name, content in snapshot(folder).items())
    listing = "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files)
    return hashlib.sha256(listing.encode()).hexdigest()


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("format[0-9]*/")), ids=lambda folder: folder.name)
def test_a_stored_format_is_byte_for_byte_as_it_was_released(folder):
    remedy = "restore it with git and mend the code; only a new format gets a new digest"
    assert folder_digest(folder) == DIGESTS.get(folder.name), remedy


def test_the_folders_of_release_0_1_are_as_they_were_stored():
    archive = Path(__file__).with_name("folders-0.1.0.tar.xz").read_bytes()
    assert hashlib.sha256(archive).hexdigest() == "8832c6851e56d0b6537318a0af5f0c098c1b3ebb09630228c1237eee6d350766"
