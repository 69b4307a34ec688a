import errno
import os
import stat

import jax
import numpy as np
import pytest

import reroll
from reroll.cache import executables
from reroll.cache.store import open_store
from reroll.cli import main
from reroll.errors import CacheWarning

X = np.arange(4, dtype=np.float32)


def as_in_a_new_process(scale=3.0, **options):
    jax.clear_caches()
    result = reroll.jit(lambda x, scale: x * scale, static_argnums=1, **options)(X, scale)
    np.testing.assert_array_equal(result, X * scale)


def test_a_program_is_compiled_once_and_another_is_not_mistaken_for_it(counts):
    for scale in (3.0, 3.0, 4.0):
        as_in_a_new_process(scale)
    assert (counts.compiles, counts.hits) == (2, 1)


def test_a_program_for_one_device_is_not_loaded_for_another():
    for device in (*jax.devices()[:2], *jax.devices()[:2]):
        jax.clear_caches()
        result = reroll.jit(lambda x: x * 3)(jax.device_put(X, device))
        assert result.addressable_shards[0].data.devices() == {device}
        np.testing.assert_array_equal(result, X * 3)


def test_ahead_of_time_compiles_and_gradients_are_cached(counts):
    for _ in range(2):
        jax.clear_caches()
        counts.reset()
        f = reroll.jit(lambda x: jax.numpy.sin(x))
        assert np.asarray(f.lower(0.0).compile()(0.0)) == 0
        assert np.asarray(jax.vjp(f, 0.0)[1](np.float32(1))[0]) == 1
    assert (counts.compiles, counts.hits) == (0, 3)


def test_a_loaded_program_calls_the_new_callback():
    for scale in (2, 3):
        f = reroll.jit(lambda x: jax.pure_callback(lambda y: np.asarray(y) * scale, x, x))  # noqa: B023
        np.testing.assert_array_equal(f(X), X * scale)


@pytest.mark.parametrize("setting", ["REROLL_CACHE=0", "REROLL_DISABLE=1", None])
def test_it_can_be_turned_off(setting, folder, monkeypatch):
    if setting:
        monkeypatch.setenv(*setting.split("="))
    as_in_a_new_process(cache=bool(setting))
    assert not folder.exists()


def test_the_folder_is_private_and_jax_config_is_untouched(folder):
    settings = jax.config.values.copy()
    as_in_a_new_process()
    assert jax.config.values == settings
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_a_folder_that_others_can_write_to_is_not_loaded_from(folder, counts):
    as_in_a_new_process()
    folder.chmod(0o777)
    with pytest.warns(CacheWarning, match="others can write"):
        as_in_a_new_process()
    assert counts.hits == 0


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: b"", lambda data: data[:-9] + b"x" * 9]
)
def test_a_damaged_entry_is_repaired(damage, folder, counts):
    as_in_a_new_process()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    as_in_a_new_process()
    as_in_a_new_process()
    assert (counts.compiles, counts.hits) == (2, 1)


def test_another_processor_compiles_its_own(counts, monkeypatch):
    as_in_a_new_process()
    monkeypatch.setattr(executables, "_processor", lambda: "another")
    as_in_a_new_process()
    assert counts.hits == 0


def test_a_full_disk_warns_and_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    with pytest.warns(CacheWarning, match="No space left"):
        as_in_a_new_process()
    assert list(folder.iterdir()) == []


def test_a_folder_that_cannot_be_made_warns(folder):
    folder.write_text("a file")
    with pytest.warns(CacheWarning, match="REROLL_CACHE_DIR"):
        as_in_a_new_process()


def test_the_least_recently_used_entries_are_evicted(folder, monkeypatch):
    monkeypatch.setattr("reroll.cache.store.DEFAULT_CAP", 3500)
    store = open_store()
    (folder / "notes.txt").write_text("not an entry")
    for key in "abc":
        store.write(key, bytes(1000))
    for age, entry in enumerate(store.entries()):
        os.utime(entry.path, (age, age))
    store.read("a")
    store.write("d", bytes(1000))
    store.write("too big", bytes(4000))
    assert len(store.entries()) == 3
    assert store.read("a") and store.read("d") and (folder / "notes.txt").exists()


def test_the_command_shows_and_clears_only_entries(folder, capsys):
    assert main(["cache"]) == 0
    assert not folder.exists()
    as_in_a_new_process()
    (entry,) = folder.iterdir()
    entry.with_suffix(".reroll.draft").write_text("left by a killed process")
    (folder / "notes.txt").write_text("not an entry")
    assert main(["cache"]) == main(["cache", "clear"]) == 0
    assert "entries  2" in capsys.readouterr().out
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_what_came_from_the_cache_of_jax_is_not_stored(folder, tmp_path, start):
    script = """
        import os, jax, reroll
        for switch in "011":
            os.environ["REROLL_CACHE"] = switch
            jax.clear_caches()
            print(reroll.jit(lambda x: jax.numpy.sin(x) + 1)(0.0))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert start(script, **settings).communicate()[0].split() == ["1.0"] * 3
    assert list(folder.iterdir()) == []
