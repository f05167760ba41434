"""What this package needs from torch's internals: the autograd engine, the stack of function
modes, a hook on module calls, and switches that are always turned back."""

import contextlib
import ctypes
import functools
import logging
import operator
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _NormBase
from torch.utils import _python_dispatch, _pytree

from autoaccum.interrupts import held, safe_point

Context = contextlib.AbstractContextManager[Any]
NOTHING: Context = contextlib.nullcontext()

_C: Any = torch._C

# Threads.


def inherited(key: str) -> Any:
    """What this thread has `handed_down`. A GPU runs a backward pass in a thread of its own, which
    sees the values of the thread that started the pass."""
    return _C._get_obj_in_tls(key)[0] if _C._is_key_in_tls(key) else None


def _stash(key: str, value: Any) -> None:
    box = [value]
    references = sys.getrefcount(box)
    _C._stash_obj_in_tls(key, box)
    # torch 2.11 and earlier take no reference, but drop one later, which would crash Python.
    if sys.getrefcount(box) == references:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))


@contextlib.contextmanager
def handed_down(key: str, value: Any) -> Iterator[None]:
    before = inherited(key)
    _stash(key, value)
    try:
        yield
    finally:
        _stash(key, before)
        # Where torch can forget it, a thread that is ending need not call into Python for it.
        if before is None and hasattr(_C, "_remove_obj_from_tls"):
            _C._remove_obj_from_tls(key)


class Shared:
    """A change to the whole process. It is made when the first thread enters, and is undone when
    the last one leaves."""

    def __init__(self, change: Callable[[], Context]) -> None:
        self._change, self._undo = change, contextlib.ExitStack()
        self._users, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


# The autograd engine.

nodes_made = _C._autograd._get_sequence_nr  # So far, by this thread.
is_accumulating = torch.autograd._is_checkpoint_valid  # In `backward()`, not in `autograd.grad`.


def is_in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_transforming() -> bool:
    """Whether we are inside `torch.func` or forward-mode differentiation."""
    return _C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def seed_for(root: Tensor, value: float | Tensor) -> Tensor:
    """The gradient `value`, in the shape and on the device of `root`. The engine casts its type."""
    if isinstance(value, Tensor):
        seed = value if value.device == root.device else value.to(root.device)
        return seed if seed.shape == root.shape else seed.expand(root.shape)
    dtype = torch.float64 if root.dtype is torch.float64 else torch.float32
    return torch.full(root.shape, value, dtype=dtype, device=root.device)


def backward(roots: list[Tensor], seeds: list[Tensor]) -> None:
    """`torch.autograd.backward` without its checks, which cost as much as a small layer."""
    if set(map(type, roots)) != {Tensor}:
        torch.autograd.backward(roots, seeds)
        return
    torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(seeds), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def nodes_of(roots: list[Tensor]) -> list[Any]:
    """Every autograd node that a backward pass from `roots` would run."""
    nodes: list[Any] = []
    seen: set[Any] = {None}
    for root in roots:
        if root.grad_fn not in seen:
            seen.add(root.grad_fn)
            nodes.append(root.grad_fn)
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def leaves_of(roots: list[Tensor]) -> list[Tensor]:
    """Every tensor whose `.grad` a backward pass from `roots` would add to."""
    kind = _C._functions.AccumulateGrad
    leaves = [node.variable for node in nodes_of(roots) if type(node) is kind]
    return leaves + [root for root in roots if root.grad_fn is None]


def number_of(node: Any) -> int:
    """A node's place in the count of `nodes_made`. A leaf's is beyond them all."""
    return node._sequence_nr()


def needed_inputs(ctx: Any) -> Iterator[bool]:
    """For each tensor that a Function took, whether the running pass wants its gradient."""
    for node, _ in ctx.next_functions:
        try:
            is_needed = node is not None and _C._will_engine_execute_node(node)
        except RuntimeError:  # It declines to answer for a leaf that `autograd.grad` was given.
            is_needed = True
        yield is_needed


def when_gradient_is_read(tensor: Tensor, callback: Callable[[], None]) -> None:
    """Calls back from a pass that may hand the gradient of `tensor` to the user's code."""

    def hook(_: Tensor | None) -> None:
        is_target = not any(needed_inputs(_C._current_autograd_node()))  # The pass ends here.
        if is_target or not is_accumulating() or len(handle.hooks_dict_ref() or ()) > 1:
            callback()

    handle = tensor.register_hook(hook)


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def own_saved_tensors() -> Context:
    """Keeps activations as usual, also inside `checkpoint` or a graph that keeps none."""
    if not has_saved_tensor_hooks():
        return NOTHING
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def graph_without_activations() -> Context:
    """A forward pass with training's kernels and random draws, in about the memory of `no_grad`."""

    def unpack(saved: Tensor | None) -> Tensor:
        if saved is None:
            raise RuntimeError("This activation was dropped by saved tensor hooks.")
        return saved

    return torch.autograd.graph.saved_tensors_hooks(
        lambda t: None if t.requires_grad and t.numel() != 1 else t.detach(), unpack
    )


def lacks_activations(error: BaseException) -> bool:
    """Whether code has tried to differentiate a `graph_without_activations`."""
    return "saved tensor hooks" in str(error)  # torch.func's refusal has these words too.


# Function modes.

current_mode = torch.overrides._get_current_function_mode
current_modes = torch.overrides._get_current_function_mode_stack
push_mode, pop_mode = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
without_modes = _C.DisableTorchFunction


@contextlib.contextmanager
def outside_our_modes() -> Iterator[None]:
    """Lifts the function modes that this package has entered."""
    with contextlib.ExitStack() as stack:
        while type(current_mode()).__module__.startswith("autoaccum."):
            stack.callback(push_mode, pop_mode())
        yield


# The dispatcher.


class DispatchMode(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True
    is_on = False  # Whether it is making lazy tensors, which compiled code cannot take.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile silently runs the model uncompiled.

    # torch's own versions also save and restore flags of the whole process, which two threads
    # would leave set.

    def __enter__(self) -> Any:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _python_dispatch._pop_mode()


dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
without_dispatch = _C._DisableTorchDispatch
map_only = _pytree.tree_map_only


@contextlib.contextmanager
def below_autograd(modes: list[Any]) -> Iterator[None]:
    """The state inside `__torch_dispatch__`, with only these dispatch `modes` further below."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_python_dispatch._disable_current_modes())
        for mode in modes:
            _python_dispatch._push_mode(mode)
            stack.callback(_python_dispatch._pop_mode)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            without_modes(),
            _C._DisableAutocast(),
            _C._DisableFuncTorch(),
            _C._AutoDispatchBelowADInplaceOrView(),
            _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Python, False),
        ):
            yield


def is_operator(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload)


def is_composite(func: Any) -> bool:
    """Whether it has no kernels but a recipe of other operators."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, func.name())
    is_known = _C._dispatch_has_kernel(func.name())
    return is_known and has("CompositeImplicitAutograd") and not has("CPU")


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that a call changes. BatchNorm's schemas do not name its running statistics."""
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    names = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    names += ["running_mean", "running_var"] * bool(given.get("training"))
    values = (given.get(name) for name in names)
    items = (item for value in values for item in (value if type(value) is list else [value]))
    return [item for item in items if isinstance(item, Tensor)]


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Inside, operators give tensors with the shapes, strides and devices of real ones."""
    log = logging.getLogger("torch._subclasses.fake_tensor")  # It prints each error that it raises.
    with _faking, _python_dispatch._disable_current_modes(), _fake_mode():
        was_disabled = log.disabled
        try:
            log.disabled = True
            yield
        finally:
            log.disabled = was_disabled


def forget_fake_shapes() -> None:
    """torch keeps the result of every such operator, in one cache that has no bound."""
    with _faking:
        _fake_mode().cache_clear()


_faking = threading.RLock()  # The mode sets flags of the whole process.


def _fake_mode() -> Any:
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_fallback_kernels=False)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    return torch.get_device_module(device).default_generators[device.index]


# Tensors without memory.


def without_memory(kind: Any, spec: Any, device: torch.device, nbytes: int) -> Any:
    """An instance of a subclass of `Tensor`, whose storage claims to have so many bytes."""
    shape, stride, offset, dtype = spec
    tensor = Tensor._make_wrapper_subclass(
        kind, shape, stride, offset, dtype=dtype, device=device, storage_size=nbytes
    )
    _C._set_throw_on_mutable_data_ptr(tensor)  # Or an extension would write to a null pointer.
    return tensor


def storage_id(tensor: Tensor) -> int:
    return _C._storage_id(tensor) if _C._has_storage(tensor) else 0


def may_have_numpy_alias(tensor: Tensor) -> bool:
    """Sharing memory with an array fixes a storage's size. So does loading a weight by `mmap`."""
    is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    return tensor.is_cpu and not is_weight and not tensor.untyped_storage().resizable()


def inference_like(tensor: Tensor) -> Context:
    is_inference = tensor.is_inference()
    is_same = is_inference == torch.is_inference_mode_enabled()
    return NOTHING if is_same else torch.inference_mode(is_inference)


def revived(ref: "weakref.ref[Any]") -> Any:
    """A tensor from a weak reference, also if only C++ has been holding it."""
    if (tensor := ref()) is not None:
        tensor._fix_weakref()
    return tensor


def swap(first: Tensor, second: Tensor, attributes: tuple[str, ...]) -> None:
    """Each Python object becomes the other's tensor. Autograd keeps the tensors that it has."""
    try:
        _C._swap_tensor_impl(first, second)
    except RuntimeError:  # It declines for a tensor that C++ refers to weakly.
        return
    first.__class__, second.__class__ = second.__class__, first.__class__
    vars(second).update({name: vars(first).pop(name) for name in attributes})


# Modules.

hook_tables = operator.attrgetter(
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_forward_hooks", "_forward_hooks_with_kwargs"),
    *("_backward_pre_hooks", "_backward_hooks"),
)


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` without building their names, since it runs at every step."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def parameters_in(modules: list[nn.Module]) -> list[Tensor]:
    return [p for module in modules for p in module._parameters.values() if p is not None]


def modules_being_called() -> list[nn.Module]:
    """Those whose calls this thread is inside, from the innermost out."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _CALL)
    return [_first_argument(frame) for frame in frames]


_CALL = nn.Module._call_impl.__code__


def _first_argument(frame: Any) -> Any:
    variables = frame.f_locals
    module = variables["self"]
    if type(variables) is dict and sys.gettrace() is None:  # A copy, which would hold the inputs.
        variables.clear()
    return module


def is_torchs_own(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules.")


@contextlib.contextmanager
def wrapped_forward(
    modules: Iterable[nn.Module],
    wrapper: Callable[..., Any],
    bind: Callable[..., Callable[..., Any]] = functools.partial,
) -> Iterator[None]:
    """Inside, each module's forward is `wrapper(module, its own forward, ...)`.

    Compiled code knows a forward by its identity. For one that it traces, keep and pass the same
    `bind=functools.cache(functools.partial)` at every step.
    """
    own = [(module, vars(module).get("forward")) for module in modules]
    try:
        for module, _ in own:
            vars(module)["forward"] = bind(wrapper, module, module.forward)
        yield
    finally:
        for module, forward in own:
            vars(module).pop("forward", None)
            if forward is not None:
                vars(module)["forward"] = forward


# The hook on module calls. A global forward hook would slow every module down, make torch.compile
# warn, and could not replace a call. But each call first reads the module's `_compiled_call_impl`,
# where compiled code does not look. So during a step, a descriptor listens there.

_COMPILED_CALL = "_compiled_call_impl"
INTERCEPTOR = "autoaccum.interceptor"  # The key of the one that a thread has `inherited`.
UNHEARD = "_autoaccum_unheard"  # An attribute of modules whose calls are never to be cut.


class _Thread(threading.local):
    model: Any = None  # The `TrackedModel` of this thread's step, which meets other modules.
    mode: Any = None  # The function mode around this thread's loss, which some modules lift.


class _CallHook:
    def __get__(self, module: Any, kind: Any = None) -> Any:
        if module is None:
            return None
        if not is_dynamo_compiling():
            if held:
                safe_point()
            model = thread.model
            if model and not model.has_pooled and isinstance(module, _NormBase):
                model.has_pooled = model.needs_whole_batch([module])
            if model and id(module) not in model.inside and model.is_stranger(module):
                return functools.partial(model.first_call, module)
            if thread.mode is not None:
                return functools.partial(thread.mode.call_module, module)
            # torch reads this twice for a call, so no other thread may change the answer.
            if interceptors and inherited(INTERCEPTOR):
                return functools.partial(intercepted_call, module)
        return module.__dict__.get(_COMPILED_CALL)

    def __set__(self, module: Any, value: Any) -> None:
        module.__dict__[_COMPILED_CALL] = value


thread, _call_hook = _Thread(), _CallHook()
interceptors: list[Any] = []  # Of all threads. While there are none, no call needs to ask.
_listeners: list[object] = []
_listeners_lock = threading.Lock()


def listen_to_calls(listener: object) -> None:
    with _listeners_lock:
        _listeners.append(listener)
        setattr(nn.Module, _COMPILED_CALL, _call_hook)


def stop_listening(listener: object) -> None:
    """Once nobody listens, `nn.Module` is as torch made it."""
    with _listeners_lock:
        _listeners.remove(listener)
        if not _listeners:
            setattr(nn.Module, _COMPILED_CALL, None)


def intercepted_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return call_as_usual(module, args, kwargs)


def call_as_usual(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Unless whole-batch mode answers the call."""
    if interceptors and (interceptor := inherited(INTERCEPTOR)) and UNHEARD not in module.__dict__:
        outputs = interceptor.call(module, args, kwargs)
        if outputs is not NotImplemented:
            return outputs
    return (module.__dict__.get(_COMPILED_CALL) or module._call_impl)(*args, **kwargs)


# The compiler.


def compiled_part(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile(module)` or `module.compile()` was given, if either was."""
    if "_orig_mod" in module._modules:
        return module._modules["_orig_mod"]
    return module if module.__dict__.get(_COMPILED_CALL) else None


def hide_from_compiler(function: Any, with_callees: bool = True) -> None:
    """Keeps torch.compile from taking `function` for the user's code, without a graph break."""
    action = eval_frame._FrameAction
    callees = action.SKIP if with_callees else action.DEFAULT
    strategy = eval_frame._FrameExecStrategy(action.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


hide_from_compiler(_CallHook.__get__)
hide_from_compiler(call_as_usual, with_callees=False)
hide_from_compiler(intercepted_call, with_callees=False)


_EAGER = "autoaccum.eager"


class _StanceByThread:
    """Stands in for torch.compile's stance, of which the process has only one."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def __getattr__(self, name: str) -> Any:
        is_eager = name == "stance" and inherited(_EAGER)
        return "force_eager" if is_eager else getattr(self._usual, name)


hide_from_compiler(inherited)
hide_from_compiler(_StanceByThread.__getattr__)


@Shared
@contextlib.contextmanager
def _stance_by_thread() -> Iterator[None]:
    dynamo: Any = sys.modules["torch._dynamo.eval_frame"]
    usual = dynamo._stance
    dynamo._stance = own = _StanceByThread(usual)
    try:
        yield
    finally:
        if dynamo._stance is own:  # Or another thread has set one since.
            dynamo._stance = usual


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Keeps the odd shapes of probes and checks from being compiled, in this thread alone."""
    # Not the module, which is listed while another thread is still importing it.
    has_compiler = hasattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance")
    with (
        _stance_by_thread if has_compiler else NOTHING,
        _fusing_flex_attention if _FLEX in sys.modules else NOTHING,
        handed_down(_EAGER, True),
    ):
        yield


# Uncompiled, `flex_attention` builds the matrix of all scores. So a large call stays compiled.

_FLEX = "torch.nn.attention.flex_attention"
_MOST_SCORES = 2**25


@Shared
@contextlib.contextmanager
def _fusing_flex_attention() -> Iterator[None]:
    flex: Any = sys.modules[_FLEX]
    operator, flex.flex_attention_hop = flex.flex_attention_hop, flex_attention
    try:
        yield
    finally:
        flex.flex_attention_hop = operator


def flex_attention(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    """Stands in for the operator, under its name, which is what the loss's record shows."""
    tensors = query, key, value
    if is_dynamo_compiling() or not _should_fuse(query, key):
        return torch.ops.higher_order.flex_attention(*tensors, *others)
    if torch.overrides.has_torch_function(tensors):
        return torch.overrides.handle_torch_function(flex_attention, tensors, *tensors, *others)
    with handed_down(_EAGER, False):
        results = _compiled_flex_attention()(*map(_plain, tensors), *others)
    for result in results:
        if result.requires_grad:
            result.register_hook(lambda grad: grad if grad is None else _plain(grad))
    return results


def _should_fuse(query: Tensor, key: Tensor) -> bool:
    if not inherited(_EAGER) or any(getattr(mode, "is_on", False) for mode in dispatch_modes()):
        return False
    with without_modes():
        return query.shape[:-1].numel() * key.shape[-2] > _MOST_SCORES


def _plain(tensor: Tensor) -> Tensor:
    """A lazy tensor from before the mode was switched off has a real copy."""
    return tensor if type(tensor) is Tensor else tensor.clone()


@functools.cache
def _compiled_flex_attention() -> Callable[..., Any]:
    def attend(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
        for tensor in (query, key, value):  # The kernel needs the heads' number and size.
            torch._dynamo.mark_static(tensor, 1)
            torch._dynamo.mark_static(tensor, 3)
        outputs, sums, maxima = torch.ops.higher_order.flex_attention(query, key, value, *others)
        options, nothing = others[3], query.new_empty(0)  # The CPU's kernel has only the first.
        return (
            outputs,
            sums if options["OUTPUT_LOGSUMEXP"] else nothing,
            maxima if options["OUTPUT_MAX"] else nothing,
        )

    return torch.compile(attend)


def graphs_compiled() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


def replays_cuda_graphs(device: torch.device) -> bool:
    """Whether torch.compile has CUDA graphs there. Each run overwrites the last's results."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type != "cuda":
        return False
    # Not `get_manager`, which in some versions raises in a thread that has compiled nothing.
    container = getattr(trees.local, "tree_manager_containers", {}).get(device.index)
    return container is not None and container.tree_manager is not None


# Switches.


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    # Put back module by module, since `model.train()` would thaw a frozen BatchNorm.
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def with_gradients() -> Context:
    """Undoes a caller's `no_grad` or `inference_mode`."""
    return NOTHING if torch.is_grad_enabled() else torch.inference_mode(False)
