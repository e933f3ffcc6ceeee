"""The private parts of torch that the package relies on. If this fails after an upgrade, fix torch_compat.py."""

import ast
import re
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from monai.data import MetaTensor
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode, has_torch_function

import monai_nanguard
from monai_nanguard import NanGuardError, StepGuard, hooks, torch_compat
from monai_nanguard.patching import undoing

ONES = torch.ones(4)


def test_tensors():
    with torch_compat.without_subclasses():
        assert type(MetaTensor(ONES) + 1) is torch.Tensor
    targets = [torch.zeros(4), torch.zeros(4).double()]
    torch_compat.copy_all(targets, [ONES, ONES.double()])
    torch_compat.scale_all(targets, 3.0)
    assert [norm.item() for norm in torch_compat.norms(targets, None)] == [6, 6]
    assert sorted(torch_compat.by_device_and_dtype([*targets, ONES]).values()) == [[0, 2], [1]]
    sparse, version = ONES.to_sparse(), torch_compat.version_of(targets[0])
    torch_compat.sparse_values(sparse).zero_()
    assert not sparse.to_dense().any() and torch_compat.version_of(targets[0].zero_()) == version + 1
    assert torch_compat.storage_id(ONES[1:].untyped_storage()) == torch_compat.storage_id(ONES.untyped_storage())


def test_modules_and_loaders():
    module, seen = nn.BatchNorm1d(2), []
    torch_compat.buffer_table(module)["running_mean"] = torch_compat.parameter_table(module)["bias"] = ONES
    assert module.running_mean is module.bias is ONES
    module.forward = lambda: seen.append(sys._getframe(1).f_code)
    module()
    assert seen == [torch_compat.module_call_code()]
    assert torch_compat.uncompiled(torch.compile(module, backend="eager")) is module
    module.compile(backend="eager")
    assert torch_compat.is_compiled(module)
    loader = torch.utils.data.DataLoader([7], batch_size=None)
    torch_compat.route_batches(iterator := iter(loader), lambda fetch: fetch() + 1)
    assert torch_compat.has_stock_iterator(loader) and list(iterator) == [8]
    assert isinstance(iter(torch.utils.data.DataLoader([1])), torch_compat.loader_iterator())


def test_the_scaler_and_autocast():
    scaler, weight = torch.amp.GradScaler("cpu", init_scale=8.0), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    assert (torch_compat.scaler_tensors(scaler), torch_compat.scaler_start(scaler)) == ((), (8.0, 0))
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    torch_compat.forget_scaler_step(scaler)
    scaler.unscale_(optimizer)
    torch_compat.scaler_tensors(scaler)[0].fill_(2)
    assert torch_compat.scaler_state_dict(scaler, (2.0, 0)) == scaler.state_dict()
    region = torch.autocast("cpu")
    with undoing() as undo:
        torch_compat.switch_off_autocast(undo, region)
        with region:
            assert not torch.is_autocast_enabled("cpu")


def test_replays():
    assert issubclass(torch_compat.dispatch_mode_class(), object)
    assert torch_compat.written_arguments(torch.ops.aten.add_.Tensor) == ((0, "self"),)
    root, seen = torch.ones(1, requires_grad=True).sqrt(), []
    number = torch_compat.latest_node_number()
    root.grad_fn.register_prehook(lambda _: seen.append(torch_compat.running_node()))
    root.backward()
    assert seen == [("SqrtBackward0", number)] and torch_compat.running_node() is None
    lower, upper = TorchFunctionMode().__enter__(), TorchFunctionMode().__enter__()
    with torch_compat.without_function_modes():
        assert not has_torch_function((ONES,))
    for mode in (lower, upper):
        assert has_torch_function((ONES,))
        torch_compat.remove_function_mode(mode)
    assert not has_torch_function((ONES,))
    assert not torch_compat.is_being_traced()
    assert torch.vmap(lambda x: x * torch_compat.is_being_traced())(ONES).all()


def test_a_scripted_network_forgets_its_fused_graph():
    network = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Sigmoid()))
    assert "DifferentiableGraph" in [network(ONES[None]).grad_fn.name() for _ in range(4)][-1]
    torch_compat.drop_fused_graphs([network])
    with torch.jit.optimized_execution(False):
        assert network(ONES[None]).grad_fn.name() == "SigmoidBackward0"
    assert torch_compat.class_name(network) == "Sequential"


def test_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapper, calls = DistributedDataParallel(nn.Linear(4, 1)), []
        wrapper.register_comm_hook("state", lambda state, bucket: None)
        with undoing() as undo, torch.no_grad():
            for name in (torch_compat.DDP_BEFORE_FORWARD, torch_compat.DDP_AFTER_FORWARD):
                hooks.intercept(undo, DistributedDataParallel, name, lambda f, *a: calls.append(1) or f(*a))
            wrapper(ONES)
        count = torch_compat.collectives_so_far(wrapper.process_group)
        torch.distributed.all_reduce(torch.ones(1))
        assert torch_compat.collectives_so_far(wrapper.process_group) == count + 1
        assert (len(calls), torch_compat.communication_states(wrapper)) == (2, ["state"])
        assert torch_compat.default_store() is not None and not torch_compat.is_joining(wrapper)
        del wrapper  # If it outlives the group, torch may wait for gloo's threads while it holds the GIL.
    finally:
        torch.distributed.destroy_process_group()


def test_a_patch_hears_only_its_own_thread_and_goes_with_its_last_handler():
    owner = type("Owner", (), {"number": lambda self: 1})
    original, results = owner.number, {}
    entered, first_left = threading.Event(), threading.Event()

    def second():
        with undoing() as undo:
            hooks.intercept(undo, owner, "number", lambda call, self: call(self) + 100)
            entered.set()
            first_left.wait(10)
            results["second"] = owner().number()

    thread = threading.Thread(target=second)
    with undoing() as undo:
        hooks.intercept(undo, owner, "number", lambda call, self: call(self) + 10)
        thread.start()
        entered.wait(10)
        results["first"] = owner().number()
        with hooks.earlier_handlers_muted():
            results["muted"] = owner().number()
    results["afterwards"] = owner().number()
    first_left.set()
    thread.join()
    assert results == {"first": 11, "muted": 1, "afterwards": 1, "second": 101} and owner.number is original


def test_someone_elses_patch_on_top_of_ours_is_kept():
    owner = type("Owner", (), {"number": lambda self: 1})
    with undoing() as undo:
        hooks.intercept(undo, owner, "number", lambda call, self: call(self) + 10)
        ours = owner.number
        owner.number = lambda self: ours(self) * 2
        assert owner().number() == 22
    assert owner().number() == 2


def test_a_torch_that_lacks_a_private_name_is_refused_by_that_name(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_norm")
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.raises(NanGuardError, match=r"no torch._foreach_norm, torch._C._current_autograd_node, .*Upgrade"):
        StepGuard()


def test_no_other_file_uses_a_private_name_of_torch():
    examples = (
        torch,
        torch._C,
        torch.Tensor,
        nn.Linear(1, 1),
        torch.amp.GradScaler("cpu"),
        SimpleNamespace(_orig_mod=1),
    )
    private = {name for example in examples for name in dir(example) if re.fullmatch(r"_[A-Za-z].*", name)}
    found = []
    for file in Path(monai_nanguard.__file__).parent.rglob("*.py"):
        nodes = [] if file.name == "torch_compat.py" else list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        own = {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        own |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "self"}
        for node in nodes:
            if isinstance(node, ast.Attribute) and node.attr in private - own:
                found.append(f"{file.name}: {node.attr}")
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                found += [f"{file.name}: {name}" for name in names if name.startswith("_")]
    assert found == []


def test_it_is_known_whether_anything_was_compiled():
    torch.compiler.reset()
    assert not torch_compat.has_compiled()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert torch_compat.has_compiled()
