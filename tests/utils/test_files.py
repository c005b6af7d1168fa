import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from yolo_cuda.utils.files import claim_free_name, output_folder, replacing


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_no_name_is_given_out_twice(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        stems = list(pool.map(lambda _: claim_free_name(tmp_path / "a.b", ".jpg", "/"), range(32)))
    assert len(set(stems)) == 32
    assert set(names_in(tmp_path)) == {stem.name + ending for stem in stems for ending in (".jpg", "")}


def test_a_name_must_be_free_with_every_ending(tmp_path):
    (tmp_path / "a.txt").write_text("mine")
    (tmp_path / "a-2.jpg").symlink_to("nowhere")
    assert claim_free_name(tmp_path / "a", ".jpg", ".txt") == tmp_path / "a-3"
    assert names_in(tmp_path) == ["a-2.jpg", "a-3.jpg", "a-3.txt", "a.txt"]


def test_a_new_output_folder_is_kept_only_if_it_was_used(tmp_path):
    with output_folder(None, tmp_path / "run") as first, output_folder(None, tmp_path / "run") as second:
        (second / "a").touch()
    assert (first.name, names_in(tmp_path)) == ("run", ["run-2"])


def test_replacing_keeps_a_link_and_the_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    with replacing(tmp_path / "link") as partial:
        partial.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "real").read_text(), (tmp_path / "real").stat().st_mode & 0o777) == ("new", 0o600)


def test_replacing_writes_into_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with replacing(tmp_path / "pipe") as partial:
            partial.write_text("new")
        assert (reader.read(), (tmp_path / "pipe").is_fifo()) == ("new", True)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "a") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert (names_in(tmp_path), (tmp_path / "a").read_text()) == (["a"], "old")
