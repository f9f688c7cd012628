"""Tuning on the CPU device, where the clock is a count of instructions."""

import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ptxwheel import cpu, load_kernel
from ptxwheel.cache import Settings
from ptxwheel.cli import main
from ptxwheel.fattn import table_files
from ptxwheel.fattn.launch.modules import Functions, attention_request
from ptxwheel.fattn.planning.overrides import Choice, Winner
from ptxwheel.fattn.tuning import Tuner
from ptxwheel.fattn.tuning.bench import Bench
from ptxwheel.fattn.tuning.contest import choice_of
from ptxwheel.fattn.warm import Workload
from tests.support.attention_inputs import qkv, same_bits
from tests.support.gradient_reference import check_backward
from tests.support.reference import check

MODEL = {"dtype": "float16", "head_size": 64, "heads": 4, "kv_heads": 1, "causal": True}
ONE_DECODE = MODEL | {"batch": 1, "context": 512, "prefill": 0}
# As that release wrote it. Its entries are for a batch of 1 with 128 keys, and then UNUSUAL.
RELEASED_TABLE = Path(__file__).with_name("tuning_table_0.1.0.json").read_text()
UNUSUAL = Winner("decode_f16_64", rows=32, slots=3, splits=4, unsplit_blocks=4)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty cache. The usual one stays readable as a layer, for the CPU device's compiled core."""
    usual = Settings.from_environment()
    load_kernel("fattn", device="cpu").module("merge").function("merge").launcher()
    monkeypatch.setenv("PTXWHEEL_CACHE_PATH", os.pathsep.join(map(str, (usual.root, *usual.layers))))
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PTXWHEEL_CPU_MULTIPROCESSORS", "5")
    monkeypatch.delenv("PTXWHEEL_TUNING", raising=False)
    return tmp_path / "cache"


def fresh(arch="8.0"):
    return load_kernel("fattn", device="cpu", arch=arch)


def choice_of_a_call(fattn=None, batch=4, keys=512, **options):
    fattn = fattn or fresh()
    with cpu.counting() as counts:
        check(fattn, *qkv(batch, 1, keys, 4, 1), **options)
    plan = fattn.plans[-1]
    assert counts.launches == 1 + bool(plan.merge_grid), "nothing may be measured during a call"
    return Choice.of(plan.tile, *plan.splits)._replace(family=None)


@pytest.fixture
def stored():
    """The path of a table whose one entry is UNUSUAL, and what the planner would choose without it."""
    fattn = fresh()
    default = choice_of_a_call(fattn)
    assert default != UNUSUAL.choice_for()
    table_files.store(fattn, fattn.plans[-1].kind, UNUSUAL)
    return table_files.prepare_path(fattn), default


def test_the_cheapest_alternative_wins_and_later_calls_use_it(monkeypatch):
    costs, own_cost = [], Bench.cost
    monkeypatch.setattr(Bench, "cost", lambda *given: costs.append(own_cost(*given)) or costs[-1])
    fattn = fresh()
    default = choice_of_a_call(fattn, batch=1)
    (result,) = Tuner(fattn, **ONE_DECODE).run()
    assert result.tried == len(costs) > 4 and not result.wrong
    assert (result.default.cost, result.best.cost) == (costs[0], min(costs)) and result.gain > 1.02
    assert result.default.choice._replace(family=None) == default
    for kernel in (fattn, fresh()):
        assert choice_of_a_call(kernel, batch=1) == result.best.choice._replace(family=None)
    (again,) = Tuner(fresh(), **ONE_DECODE).run()
    assert again.default == result.default, "the gain is over the planner, not over the last table"


@pytest.mark.parametrize("cluster", [1, 2])
def test_clusters_are_tried_and_the_table_keeps_the_faster_way(monkeypatch, cluster):
    def cost(bench, *_):
        return 1.0 if bench.fattn.plans[-1].splits == (4, cluster) else 2.0

    monkeypatch.setattr(Bench, "cost", cost)
    (result,) = Tuner(fresh("9.0"), **ONE_DECODE).run()
    assert not result.wrong and choice_of_a_call(fresh("9.0"), batch=1)[-2:] == (4, cluster)


def test_an_entry_that_names_no_cluster_runs_as_it_was_measured():
    fattn = fresh("9.0")
    choice_of_a_call(fattn)
    table_files.store(fattn, fattn.plans[-1].kind, UNUSUAL._replace(cluster=2))
    assert choice_of_a_call(fresh("9.0")) == UNUSUAL.choice_for()._replace(cluster=2)
    assert choice_of_a_call(fresh("9.0"), batch=3)[-2:] == (4, 2), "five splits would make no pairs"
    path = table_files.prepare_path(fattn)
    path.write_text(path.read_text().replace(', "cluster": 2', ""))
    assert choice_of_a_call(fresh("9.0")) == UNUSUAL.choice_for()


@pytest.mark.parametrize("cluster", [1, 8])
def test_an_entry_does_not_regroup_a_given_number_of_splits(cluster):
    """Other clusters add in another order, so a sequence's bits would depend on its batch."""
    fattn, tensors = fresh("9.0"), qkv(4, 1, 512, 4, 1)
    _, untuned = fattn(*tensors, num_splits=8, return_lse=True)
    table_files.store(fattn, fattn.plans[-1].kind, UNUSUAL._replace(splits=8, cluster=cluster))
    fattn = fresh("9.0")
    _, tuned = fattn(*tensors, num_splits=8, return_lse=True)
    assert fattn.plans[-1].tile.slots == UNUSUAL.slots
    assert same_bits(tuned, untuned) and fattn.plans[-1].splits == (8, 2)


def test_an_alternative_with_a_wrong_result_never_wins(monkeypatch):
    (honest,) = Tuner(fresh(), **ONE_DECODE).run()
    take = Bench.take

    def spoil_the_winner(bench, view):
        values, plan = take(bench, view), bench.fattn.plans[-1]
        if plan == honest.best.plan and view.dtype == "float16":
            values[0, 0, 3, 7] += 0.02
        return values

    monkeypatch.setattr(Bench, "take", spoil_the_winner)
    (result,) = Tuner(fresh(), **ONE_DECODE).run()
    assert result.wrong == [honest.best.choice] and result.best.choice != honest.best.choice


def test_an_alternative_that_writes_nothing_never_wins(monkeypatch):
    launcher = Functions.launcher

    def idle_if_deep(functions, module, name, plan=None):
        return (
            (lambda *_, **__: None)
            if plan and plan.tile.slots == 3
            else launcher(functions, module, name, plan)
        )

    monkeypatch.setattr(Functions, "launcher", idle_if_deep)
    (result,) = Tuner(fresh(), **ONE_DECODE).run()
    assert {choice.slots for choice in result.wrong} == {3} and result.best.choice.slots != 3


@pytest.mark.parametrize(
    ("arch", "more"),
    [
        (
            "9.0",
            {"prefill": 64, "batch": 0, "dtype": "bf16", "mask": "prepared", "paged": True, "page_size": 48},
        ),
        ("8.6", {"mask": "bfloat16", "sinks": True, "alibi": True, "left_padding": True, "strided": True}),
        ("7.5", {"head_size": 128, "value_size": 64, "v_in_k": True, "window": (50, 0), "softcap": 30}),
        ("6.1", {"mask": "bool", "queries": 3}),
        ("9.0", {"kv_format": ("q8_0", "q4_0"), "paged": True, "head_size": 96}),
        ("8.6", {"kv_format": ("fp8", None), "prefill": 64, "batch": 0, "strided": True}),
        ("8.0", {"kv_format": "q4_0", "head_size": 128, "value_size": 64, "v_in_k": True}),
        ("8.0", {"dropout": 0.1}),
        ("9.0", {"dropout": 0.1}),
    ],
)
@pytest.mark.slow
def test_every_option_reaches_the_calls_that_are_measured(arch, more):
    tuner = Tuner(fresh(arch), **ONE_DECODE | {"context": 128} | more)
    (result,) = tuner.run()
    assert result.tried > 1 and not result.wrong
    warm_options = {name: value for name, value in (MODEL | more).items() if name in vars(Workload)}
    _, constants = request = attention_request(result.best.plan.tile, result.best.plan.features)
    assert request in fresh(arch).modules_for(**warm_options)
    assert constants["V_IN_K"] == more.get("v_in_k", False)
    assert ("K_FORMAT" in constants, result.best.plan.features.dropout) == (
        "kv_format" in more,
        "dropout" in more,
    )


def test_a_prepared_mask_outlasts_the_clearing_of_results():
    """A cleared one would hide every tile, and so cost far less than the mask that it was prepared from."""
    model = MODEL | {"causal": False, "batch": 0, "prefill": 128}
    raw, prepared = (next(Tuner(fresh(), **model, mask=mask).run()) for mask in ("bool", "prepared"))
    assert prepared.default.cost > raw.default.cost / 2


TRAINING = MODEL | {
    "head_size": 128,
    "heads": 2,
    "batch": 0,
    "prefill": 128,
    "backward": True,
    "backward_batch": 1,
}


def backward_choice(fattn, **options):
    check_backward(fattn, *qkv(1, 128, 128, 2, 1, 128), causal=True, **options)
    return choice_of(fattn.backward_plans[-1])


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_backward_pass_has_entries_of_its_own(monkeypatch, deterministic):
    def cost(bench, calls, _):
        plans = bench.fattn.backward_plans
        return (
            1
            + bool(plans and (plans[-1].tile.module != "backward_mma_128"))
            + bool(plans and plans[-1].splits != 3)
        )

    monkeypatch.setattr(Bench, "cost", cost)
    fattn = fresh("9.0")
    default = backward_choice(fattn, deterministic=deterministic)
    forward, backward = Tuner(fattn, **TRAINING, deterministic=deterministic).run()
    assert (forward.shape.backward, backward.shape.backward, backward.wrong) == (False, True, [])
    assert backward.default.choice == default and default.module == "backward_wgmma_f16_128"
    assert backward.best.choice == Choice(module="backward_mma_128", rows=32, slots=1, splits=3, cluster=1)
    for kernel in (fattn, fresh("9.0")):
        assert backward_choice(kernel, deterministic=deterministic) == backward.best.choice
        assert backward_choice(kernel, deterministic=not deterministic).module == default.module
        assert kernel.plans[-1].tile == forward.best.plan.tile
    warmed = fresh("9.0").modules_for(dtype="float16", head_size=128, causal=True, backward=True)
    assert "backward_mma_128" in dict(warmed)


def test_a_backward_alternative_with_a_wrong_gradient_is_reported(monkeypatch, capsys):
    take = Bench.take

    def spoil_one_tile(bench, view):
        values, plans = take(bench, view), bench.fattn.backward_plans
        values.flat[-1] += 0.02 * bool(plans and plans[-1].tile.module == "backward_mma_128")
        return values

    monkeypatch.setattr(Bench, "take", spoil_one_tile)
    assert command("-q", **TRAINING) == 1
    printed = capsys.readouterr().out
    assert "128/128 backward:" in printed
    assert printed.count("its result differs") == printed.count("default's: backward_mma_128,") == 1


def test_a_backward_pass_that_cannot_run_is_refused_before_anything_runs(capsys, root, counts):
    assert command(**TRAINING, paged=True) == 1
    assert (
        "does not take block_table" in capsys.readouterr().err and not counts.launches and not root.exists()
    )


def test_an_entry_serves_similar_calls_and_no_others(stored):
    assert choice_of_a_call() == choice_of_a_call(keys=600, causal=True) == UNUSUAL.choice_for()
    assert choice_of_a_call(batch=5) == UNUSUAL.choice_for()._replace(splits=3), (
        "no more blocks than measured"
    )
    assert choice_of_a_call(num_splits=2) == UNUSUAL.choice_for()._replace(splits=2)
    for other in ({"keys": 1024}, {"batch": 1}, {"softcap": 30.0}, {"window": (100, 0)}):
        assert choice_of_a_call(**other).rows == 16
    assert choice_of_a_call(fresh("8.6")).rows == 16


def test_warming_covers_a_tuned_choice(stored):
    requests = fresh().modules_for(dtype="float16", head_size=64)
    assert any(name == UNUSUAL.module and constants["SLOTS"] == UNUSUAL.slots for name, constants in requests)


@pytest.mark.parametrize("word", ["off", "0"])
def test_a_table_can_be_switched_off(stored, monkeypatch, word):
    monkeypatch.setenv("PTXWHEEL_TUNING", word)
    assert choice_of_a_call() == stored[1]


def test_a_table_is_found_in_a_read_only_layer_and_outlasts_clearing(stored, root, monkeypatch):
    assert main(["cache", "clear"]) == 0
    layer = root.rename(root.with_name("image"))
    assert choice_of_a_call() == stored[1]
    monkeypatch.setenv("PTXWHEEL_CACHE_PATH", f"{layer}{os.pathsep}{os.environ['PTXWHEEL_CACHE_PATH']}")
    assert choice_of_a_call() == UNUSUAL.choice_for()


def test_a_checked_in_table_is_the_default_of_any_release(stored, tmp_path, monkeypatch):
    path, _ = stored
    monkeypatch.setattr(table_files, "DEFAULTS", tmp_path)
    (tmp_path / path.name).write_text(json.dumps(json.loads(path.read_text()) | {"release": "0.0.1"}))
    path.unlink()
    fattn = fresh()
    assert choice_of_a_call(fattn) == UNUSUAL.choice_for()
    table_files.store(fattn, fattn.plans[-1].kind, UNUSUAL._replace(slots=2))
    assert choice_of_a_call().slots == 2


def tune_another_shape():
    next(Tuner(fresh(), **ONE_DECODE | {"context": 64}).run())


def texts_beside(path):
    return [each.read_text(errors="replace") for each in path.parent.iterdir()]


def test_a_table_of_the_first_release_is_used_and_added_to(stored, caplog):
    path, _ = stored
    path.write_text(RELEASED_TABLE)
    assert choice_of_a_call() == UNUSUAL.choice_for()
    tune_another_shape()
    assert json.loads(path.read_text())["entries"][1:] == json.loads(RELEASED_TABLE)["entries"]
    assert choice_of_a_call() == UNUSUAL.choice_for() and not caplog.text


# Each changes the first entry, or the file around the entries. With it, the warning that it causes.
EDITS = {
    "another release": ('"0.1.0"', '"0.0.9"', None),
    "a changed digit": ('"splits": 2', '"splits": 1', None),
    "a note": ('"splits": 2', '"splits": 2, "note": "by hand"', None),
    "a tile that does not exist": ('"decode_f16_64", "rows": 16', '"decode_f16_65", "rows": 16', None),
    "a wrong type": ('"splits": 2', '"splits": "2"', "has a wrong value"),
    "a negative count": ('"keys": 128', '"keys": -128', "has a wrong value"),
    "a missing quote": ('"splits": 2', '"splits: 2', "damaged"),
    "a comma too many": ("}\n]}", "},\n]}", "damaged"),
    "no end": ("\n]}", "", "damaged"),
    "a damaged first line": ('{"format"', "", "damaged"),
}


@pytest.mark.parametrize("kind", EDITS)
def test_after_an_edit_the_other_entries_are_used_and_none_is_lost(stored, caplog, kind):
    (path, _), (old, new, reason) = stored, EDITS[kind]
    edited = RELEASED_TABLE.replace(old, new)
    assert edited != RELEASED_TABLE
    path.write_text(edited)
    with caplog.at_level(logging.WARNING, "ptxwheel"):
        assert choice_of_a_call() == UNUSUAL.choice_for()
    assert reason in caplog.text and str(path) in caplog.text if reason else not caplog.text
    tune_another_shape()
    assert choice_of_a_call() == UNUSUAL.choice_for()
    assert any(edited.splitlines()[1].rstrip(",") in text for text in texts_beside(path))


def test_tuners_that_store_at_once_lose_no_entry(stored):
    fattn = fresh()
    choice_of_a_call(fattn)
    kinds = [fattn.plans[-1].kind._replace(heads=1000 + number) for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda kind: table_files.store(fattn, kind, UNUSUAL), kinds))
    assert sum(entry["heads"] >= 1000 for entry in json.loads(stored[0].read_text())["entries"]) == 40


def test_an_edited_entry_is_used(stored):
    stored[0].write_text(RELEASED_TABLE.replace('"splits": 4', '"splits": 2'), encoding="utf-8-sig")
    assert choice_of_a_call() == UNUSUAL.choice_for()._replace(splits=2)


UNUSABLE = {
    "empty": ("", "damaged"),
    "not an object": ("[1]", "damaged"),
    "deeply nested": ("[" * 100_000, "damaged"),
    "another GPU": (RELEASED_TABLE.replace("CPU device", "Other"), "its gpu is Other"),
    "another GPU, damaged": (RELEASED_TABLE.replace("CPU device", "Other")[:-3], "its gpu is Other"),
    "another format": (RELEASED_TABLE.replace('"format": 1', '"format": 2'), "its format is 2"),
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_table_is_ignored_and_then_set_aside(stored, caplog, kind):
    (path, default), (text, reason) = stored, UNUSABLE[kind]
    path.write_text(text)
    fattn = fresh()
    with caplog.at_level(logging.WARNING, "ptxwheel"):
        assert choice_of_a_call(fattn) == default
    assert reason in caplog.text and str(path) in caplog.text
    table_files.store(fattn, fattn.plans[-1].kind, UNUSUAL)
    assert choice_of_a_call() == UNUSUAL.choice_for() and text in texts_beside(path)


def test_a_table_that_others_can_write_is_ignored_and_then_set_aside(stored):
    path, default = stored
    text = path.read_text()
    path.chmod(0o666)
    assert choice_of_a_call() == default
    tune_another_shape()
    assert choice_of_a_call() == default and text in texts_beside(path)


def test_an_entry_whose_tile_does_not_exist_is_ignored(stored):
    stored[0].write_text(RELEASED_TABLE.replace("decode_f16_64", "decode_f16_512"))
    assert choice_of_a_call() == stored[1]


def test_an_interrupted_run_keeps_its_finished_shapes_and_older_entries(stored):
    tuner = Tuner(fresh(), **ONE_DECODE | {"context": 128, "batch": (1, 2)})
    next(tuner.run())
    entries = json.loads(tuner.path.read_text())["entries"]
    assert [(each["batch"], each["keys"]) for each in entries] == [(1, 128), (4, 512)]


def test_the_usual_shapes_cover_every_power_of_two_that_fits_in_memory():
    tuner = Tuner(fresh(), dtype="bfloat16", head_size=128, heads=32, kv_heads=8)
    decodes = {(shape.batch, shape.keys) for shape in tuner.shapes + tuner.too_large if shape.queries == 1}
    assert decodes == {(2**batch, 2**keys) for batch in range(6) for keys in range(9, 16)}
    assert [shape.keys for shape in tuner.shapes if shape.queries > 1] == [2**n for n in range(7, 14)]
    assert all(shape.batch * shape.keys >= 2**18 for shape in tuner.too_large) and tuner.too_large


def command(*more, **description):
    sets = [word for name, value in description.items() for word in ("--set", f"{name}={value}")]
    return main(["tune", "--device", "cpu", *sets, *more])


def test_the_command_prints_progress_and_each_gain(capsys):
    assert command(**ONE_DECODE | {"context": 256, "prefill": 32}) == 0
    printed, progress = capsys.readouterr()
    assert "2/2 CPU device as sm_80" in progress
    rows = [line.split() for line in printed.splitlines() if " rows, " in line]
    assert [row[:3] for row in rows] == [["1", "1", "256"], ["1", "32", "32"]]
    for _, _, _, before, after, gain, *_ in rows:
        ratio = float(before.replace(",", "")) / float(after.replace(",", ""))
        assert float(gain.rstrip("x")) == pytest.approx(ratio, abs=0.006)
    assert command("--json", "-q", "--arch", "8.6", **ONE_DECODE | {"context": 64}) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["target"], data["unit"], len(data["shapes"])) == ("8.6", "instructions", 1)
    assert os.path.exists(data["table"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": None}, "tune needs the model's heads"),
        ({"kv_heads": 3}, "must be a multiple of kv_heads"),
        ({"kv_head": 1}, "tune has no option 'kv_head'. Did you mean kv_heads"),
        ({"batch": -1}, "batch must be 0 or more"),
        ({"context": "long"}, "context must be a Python int"),
        ({"softcap": -1}, "softcap must be from"),
    ],
)
def test_a_wrong_description_is_refused_before_anything_runs(capsys, root, counts, change, message):
    assert command(**ONE_DECODE | change) == 2
    assert message in capsys.readouterr().err and not counts.launches and not root.exists()


def test_a_cache_that_cannot_hold_the_table_is_reported_first(capsys, root, counts):
    root.write_text("a file")
    assert command(**ONE_DECODE) == 1
    assert "cannot be stored" in capsys.readouterr().err and not counts.launches


def test_a_missing_gpu_is_not_replaced_by_the_cpu_device(capsys):
    assert main(["tune", "--device", "999"]) == 1
    assert "tune needs the GPU that it tunes for" in capsys.readouterr().err
    assert main(["tune", "--arch", "9.0"]) == 2
