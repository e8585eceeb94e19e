"""PyTorch's features, each with its own allocator as the control. The programs are in `programs/`.

They run on the stand-in driver, and with `-m gpu` on a GPU.
"""

import ast
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
ROOT = HERE.parents[2]

CONF = "PYTORCH_CUDA_ALLOC_CONF"
HOOK = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
# Each program runs once for each of these sets of variables.
VARIABLES = {
    "a_backend_in_the_settings_does_no_harm": [{CONF: "backend:native"}],
    "a_mem_pool_keeps_its_memory_apart": [{}, {"STAND_IN": "13000", "ONE_DEVICE": "1"}],
    "an_optimisers_state_goes_to_the_host_in_place_of_activations": [
        {"PAGEPOOL_CONF": "limit=200MiB, spill=1GiB"}
    ],
    "another_librarys_pool_leaves_the_current_device_alone": [{"STAND_IN": "13000"}],
    "chunks_that_cannot_be_exported_still_serve": [{"STAND_IN": "13000 refuses-exportable"}],
    "chunks_are_imported_once_and_go_with_the_senders_cache": [{"STAND_IN": "13000"}],
    "history_has_every_tensor_with_its_frames": [{}, {"PAGEPOOL_CONF": "source=direct"}],
    "memory_saver_can_cover_the_whole_process": [{"TMS_INIT_ENABLE": "1"}],
    "nccl_is_not_shown_memory_that_moves": [{HOOK: "1"}],
    "over_the_fabric_a_receiver_needs_no_socket": [{"STAND_IN": "13000 fabric"}],
    "running_out_names_the_lines_that_hold_the_memory": [{"PAGEPOOL_CONF": "track_buffers=true"}],
    "unusual_optimisers_work_under_spill": [{"PAGEPOOL_CONF": "spill=1GiB"}],
    "without_caching_a_free_reaches_the_driver": [{"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}],
}
# And on a GPU for these as well.
GPU_VARIABLES = {
    "a_backend_in_the_settings_does_no_harm": [{CONF: "backend:cudaMallocAsync"}],
    "a_graph_replays_after_churn": [{CONF: "expandable_segments:True"}],
    "a_pause_covers_the_private_pools_that_were_begun_in_its_region": [
        {CONF: "expandable_segments:True"}
    ],
    "graph_trees_train": [{CONF: "expandable_segments:True"}],
    "nccl_registers_a_pool_and_is_captured": [{HOOK: "1"}],
    "writes_cross_over": [{"PAGEPOOL_CONF": "source=direct"}],
}
# They are about pagepool's own behaviour, or do what PyTorch's allocator does not survive.
WITHOUT_CONTROL = {
    "a_branch_is_part_of_its_graph",
    "a_drop_waits_for_no_other_stream_but_the_sender_does",
    "a_graph_keeps_the_tensors_of_side_streams_that_it_uses",
    "a_graph_keeps_what_an_external_stream_drops_after_joining",
    "a_graph_outlasts_the_workspaces_of_cublas",
    "a_handle_passes_a_restricted_unpickler",
    "a_handle_that_is_of_no_use_says_why",
    "a_killed_receiver_writes_into_no_later_tensor",
    "a_killed_receivers_tensors_come_back",
    "a_new_tensor_at_an_old_address_is_not_the_old_one",
    "a_receiver_is_told_to_install_the_package_and_may_keep_its_allocator",
    "a_receiver_may_first_import_torch_as_it_unpickles",
    "a_receiver_that_may_not_connect_is_told",
    "a_sender_that_is_killed_before_its_work_is_done_hangs_no_stream",
    "a_sender_that_may_not_listen_tells_the_receiver",
    "another_librarys_pool_leaves_the_current_device_alone",
    "chunks_are_imported_once_and_go_with_the_senders_cache",
    "chunks_that_cannot_be_exported_still_serve",
    "each_setting_without_its_effect_warns_once",
    "giving_back_removes_no_file_that_pytorch_is_removing",
    "nccl_is_not_shown_memory_that_moves",
    "one_limit_covers_both",
    "over_the_fabric_a_receiver_needs_no_socket",
    "running_out_names_the_lines_that_hold_the_memory",
    "the_c_interface_finds_tensors_by_address",
}
# They need kernels, work that takes time, or the driver's own IPC.
ONLY_ON_A_GPU = {
    "a_drop_waits_for_no_other_stream_but_the_sender_does",
    "a_killed_receiver_writes_into_no_later_tensor",
    "a_sender_that_is_killed_before_its_work_is_done_hangs_no_stream",
    "graph_trees_are_paused_with_their_region",
    "models_that_take_turns_share_no_workspace_or_seed",
    "transport_libraries_see_plain_allocations_that_last",
    "writes_cross_over",
}
# The stand-in has no IPC for PyTorch's own allocator, so there these are held to a GPU's results.
SHARED_RESULTS = {
    "a_queue_carries_a_tensor": [6],
    "a_tensor_is_valid_while_either_side_has_it": [4, [[1], [2], [3], [4]], True, 0, 0],
    "many_tensors_need_few_files": None,
    "sent_tensors_come_back_unasked": [100, 2, 40 << 20],
    "transport_libraries_see_plain_allocations_that_last": 0,
}


def cases():
    for script in sorted((HERE / "programs").glob("*.py")):
        tree = ast.parse(script.read_text())
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        for function in tree.body if script.stem != "support" else []:
            if isinstance(function, ast.FunctionDef) and function.name not in used:
                yield from cases_of(script, function.name)


def cases_of(script, name):
    for variables in VARIABLES.get(name, [{}]):
        label = " ".join([name, *variables.values()])
        if script.stem != "libraries" and name not in ONLY_ON_A_GPU:
            yield pytest.param(script, name, variables, True, id=f"{label} on the stand-in")
    for variables in VARIABLES.get(name, [{}]) + GPU_VARIABLES.get(name, []):
        label = " ".join([name, *variables.values()])
        if "STAND_IN" not in variables:
            yield pytest.param(script, name, variables, False, id=label, marks=pytest.mark.gpu)


def run(script, name, variables, folder, launcher):
    folder.mkdir()
    others = {key: value for key, value in os.environ.items() if "_CONF" not in key}
    result = subprocess.run(
        [sys.executable, *launcher, script, name],
        env=others | variables,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert result.returncode == 0, f"{folder.name}:\n{result.stdout}{result.stderr}"
    return json.loads(result.stdout.splitlines()[-1])


def run_pooled(script, name, variables, folder):
    return run(script, name, variables, folder / "pooled", ["-m", "pagepool", "run"])


@pytest.mark.parametrize(("script", "name", "variables", "is_stand_in"), list(cases()))
def test_program(script, name, variables, is_stand_in, tmp_path, request):
    if name == "the_fraction_in_the_settings_binds" and torch.__version__ < "2.10":
        pytest.skip("that setting came with 2.10")
    if is_stand_in:
        variables = request.getfixturevalue("stand_in") | variables
    with ThreadPoolExecutor() as threads:
        pooled = threads.submit(run_pooled, script, name, variables, tmp_path)
        if name in WITHOUT_CONTROL or script.stem == "regions":
            expected = None
        elif is_stand_in and name in SHARED_RESULTS:
            expected = SHARED_RESULTS[name]
        else:
            expected = run(script, name, variables, tmp_path / "control", [])
    assert pooled.result() == expected == SHARED_RESULTS.get(name, expected)


def test_a_snapshot_opens_in_pagepool_compare(stand_in, tmp_path):
    name = "a_snapshot_is_whole_and_opens_in_the_viewer"
    allocations, _, _ = run_pooled(HERE / "programs/snapshots.py", name, stand_in, tmp_path)
    command = ["cargo", "run", "-q", "-p", "pagepool", "--features", "cli", "--"]
    command += ["compare", tmp_path / "pooled/snapshot.pickle", "--json"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    [trace] = json.loads(report)["traces"]
    assert trace["allocations"] == len(allocations)
