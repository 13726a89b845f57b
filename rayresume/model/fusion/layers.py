"""Finds the layers that a backend can run whole, in place of some seventy torch operations each.

A layer qualifies by the order in which its modules ran, and only if its own code did nothing but move, add and
multiply. It must then give the same result both ways.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from rayresume.kernels.backend import Angles, FusedLayer
from rayresume.kernels.checks import noise
from rayresume.kernels.rowwise import NormWeights
from rayresume.model.fusion.exactness import MOVES
from rayresume.model.fusion.fuser import DenseParts, Fuser, HeadShape, LayerParts, Mixture, UnfitError
from rayresume.model.fusion.norms import Activation, Norm
from rayresume.model.fusion.trace import Arguments, Attention, ModuleCall, Operation, attention_through, by_key
from rayresume.model.transformers_private import has_fused_experts

# The order of a fusable layer's steps, with a letter for each: Norm, Linear, Attention, activation Function,
# Mixture of experts.
_PRE_NORM_LAYER = re.compile(
    r"(?P<first_norm>N)"
    r"(?P<qkv>L|LLL|LNLNL|LLLNN"  # one projection or three, perhaps with norms on q and k
    r"|(?P<latent>LLN|LNLLN))"  # or the queries, perhaps through a latent, and then the keys' latent
    r"(?P<attention>A)"
    r"(?P<output>L)"
    r"(?P<attention_norm>N?)"
    r"(?P<second_norm>N)"
    r"(?:(?P<up>LF|LFL|LLF)(?P<down>L)|(?P<mixture>M))"
    r"(?P<mlp_norm>N?)"
)
_ALLOWED_OPERATIONS = MOVES | {"add", "mul"}
ANGLES = "position_embeddings"  # transformers' name for a layer's rotary cosines and sines


class FusedForward:
    """The `forward` of a fused layer. If it is called in any other way than in the trace, it runs the layer's own."""

    def __init__(
        self,
        call: ModuleCall,
        kernels: FusedLayer,
        parts: LayerParts,
        attention: Attention,
        is_rotary: bool,
        fuser: Fuser,
    ) -> None:
        """Takes the traced call of the layer, and the call of the attention function inside it."""
        self.__wrapped__ = call.module.forward
        self.kernels = kernels
        self.dtype = fuser.dtype
        self.is_rotary = is_rotary
        self.mixture = parts.mlp if isinstance(parts.mlp, Mixture) else None
        self._width = parts.first_norm.width
        self._widest_angles = min(parts.heads[0].size, parts.heads[1].size)
        self._angle_dtypes = fuser.angle_dtypes

        # How the layer calls its attention function
        arguments = by_key(call.args, call.kwargs)
        self._attend = attention.function
        self._attention_module = attention.args[0]
        self._mask_key = _key_of_mask(attention.args[-1], arguments)
        self.passed_on: list[str] = []  # the layer's own keyword arguments that it hands to attention
        self.constants: dict[str, Any] = {}  # attention's other keyword arguments
        for name, value in attention.kwargs.items():
            if name in call.kwargs and call.kwargs[name] is value:
                self.passed_on.append(name)
            elif isinstance(value, int | float | nn.Parameter | None):
                self.constants[name] = value
            else:
                raise UnfitError

        self._traced_types = self._types_of(arguments)
        # The config names the attention function. Its attributes are slow to read, and its dict is quick to compare.
        self._config = vars(self._attention_module.config)
        self._traced_config = dict(self._config)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = by_key(args, kwargs)
        is_as_traced = self._types_of(arguments) == self._traced_types and self._config == self._traced_config
        if is_as_traced and self.fits(arguments[0], arguments.get(ANGLES)):
            return self.run(arguments, self._attend)
        return self.__wrapped__(*args, **kwargs)

    def fits(self, x: Tensor, angles: Any) -> bool:
        """Whether the kernels can take these tensors. The kernels themselves check nothing."""
        if x.ndim != 3 or x.dtype is not self.dtype:
            return False
        batch, rows, width = x.shape
        if batch != 1 or width != self._width:
            return False
        if not self.is_rotary:
            return True
        cos, sin = angles
        angle_width = cos.shape[-1]
        shapes_fit = cos.shape == sin.shape == (1, rows, angle_width) and angle_width <= self._widest_angles
        return shapes_fit and cos.dtype is sin.dtype and cos.dtype in self._angle_dtypes

    def run(self, arguments: Arguments, attend: Callable[..., Any]) -> Tensor:
        x = arguments[0].contiguous()
        angles = contiguous_angles(arguments[ANGLES]) if self.is_rotary else None
        q, k, v = self.kernels.before_attention(x, angles)
        mask = arguments.get(self._mask_key)
        passed_on = {name: arguments[name] for name in self.passed_on}
        mixed = attend(self._attention_module, q, k, v, mask, **self.constants, **passed_on)[0]
        return self.kernels.after_attention(x, mixed)

    def _types_of(self, arguments: Arguments) -> dict[Any, type]:
        """The type of each argument but the mask, which the layer only hands on."""
        return {key: type(value) for key, value in arguments.items() if key != self._mask_key}


def contiguous_angles(angles: tuple[Tensor, Tensor]) -> Angles:
    cos, sin = angles
    return cos.contiguous(), sin.contiguous()


def _key_of_mask(mask: Any, arguments: Arguments) -> int | str | None:
    """Which of a layer's arguments is the mask that its attention got."""
    if mask is None:
        return None
    for key, value in arguments.items():
        if value is mask:
            return key
    raise UnfitError  # the layer makes a mask of its own


def fuse_layers(root: ModuleCall, keep: Collection[nn.Module], fuser: Fuser) -> None:
    """Fuse each layer of a traced forward that qualifies."""
    for call in root.calls():
        try:
            fused = _fuse(call, keep, fuser)
        except UnfitError:
            continue
        if _agrees(fused, call, fuser):
            call.module.forward = fused


def _fuse(call: ModuleCall, keep: Collection[nn.Module], fuser: Fuser) -> FusedForward:
    """Raises UnfitError unless this is the call of a layer that can be fused."""
    all_steps = list(_flatten(call, fuser))
    operations = [step for step in all_steps if isinstance(step, Operation)]
    steps = [step for step in all_steps if not isinstance(step, Operation)]
    names = {operation.name for operation in operations}
    match = _PRE_NORM_LAYER.fullmatch("".join(_letter(step, fuser) for step in steps))
    if not match or not call.args or type(call.args[0]) is not Tensor:
        raise UnfitError
    # `rotate_half` negates. Latent attention may instead rotate interleaved pairs, and that subtracts.
    rotating = {"neg", "sub"} if match["latent"] else {"neg"}
    is_rotary = bool(names & rotating)
    if not names <= _ALLOWED_OPERATIONS | rotating or (match["latent"] and not is_rotary):
        raise UnfitError
    if "forward" in vars(call.module) or _must_call_its_modules(call.module, keep):
        raise UnfitError

    groups = {name: steps[match.start(name) : match.end(name)] for name in _PRE_NORM_LAYER.groupindex}
    (attention,) = groups["attention"]
    if len(attention.args) != 5 or not hasattr(attention.args[0], "config"):  # module, q, k, v and mask
        raise UnfitError
    angles = call.kwargs.get(ANGLES)
    if is_rotary and not (isinstance(angles, tuple) and list(map(type, angles)) == [Tensor, Tensor]):
        raise UnfitError
    parts = _parts(groups)
    return FusedForward(call, fuser.fuse(parts, operations), parts, attention, is_rotary, fuser)


def _must_call_its_modules(layer: nn.Module, keep: Collection[nn.Module]) -> bool:
    _, *inner = layer.modules()
    return any(module in keep or module._forward_hooks or module._forward_pre_hooks for module in inner)


def _letter(step: Any, fuser: Fuser) -> str:
    """A step's letter in `_PRE_NORM_LAYER`, or "" for a module that only holds others."""
    if isinstance(step, Attention):
        return "A"
    if isinstance(step, Mixture):
        return "M"
    if fuser.is_linear(step):
        return "L"
    return {Norm: "N", Activation: "F"}.get(type(step.forward), "")


def _flatten(call: ModuleCall, fuser: Fuser) -> Iterator[Any]:
    """The steps of a call that have a letter, and the operations between them."""
    for step in call.steps:
        if not isinstance(step, ModuleCall):
            yield step
        elif _letter(step.module, fuser):
            yield step.module
        elif _is_mixture(step):
            yield Mixture(step.module, returns_tuple=isinstance(step.result, tuple))
        else:
            yield from _flatten(step, fuser)


def _is_mixture(call: ModuleCall) -> bool:
    """Whether it takes only hidden states, and sends them through fused experts and no attention."""
    takes_hidden = len(call.args) == 1 and not call.kwargs and type(call.args[0]) is Tensor and call.args[0].ndim == 3
    if not takes_hidden or not has_fused_experts(call.module):
        return False
    output = call.result[0] if isinstance(call.result, tuple) else call.result
    keeps_form = isinstance(output, Tensor) and (output.shape, output.dtype) == (call.args[0].shape, call.args[0].dtype)
    return keeps_form and not any(isinstance(step, Attention) for inner in call.calls() for step in inner.steps)


def _parts(groups: dict[str, list[Any]]) -> LayerParts:
    """Takes the steps that each group of `_PRE_NORM_LAYER` matched."""

    def norms(name: str) -> list[NormWeights]:
        return [module.forward.weights for module in groups[name] if isinstance(module.forward, Norm)]

    def linears(name: str) -> list[Any]:
        return [module for module in groups[name] if not isinstance(module.forward, Norm | Activation)]

    def dense_parts() -> DenseParts:
        activation = next(module.forward.kind for module in groups["up"] if isinstance(module.forward, Activation))
        return DenseParts(up=linears("up"), activation=activation, down=groups["down"][0])

    stream_norms = norms("first_norm") + norms("attention_norm") + norms("second_norm") + norms("mlp_norm")
    if len({norm.width for norm in stream_norms}) > 1:
        raise UnfitError
    _, q, k, v, _ = groups["attention"][0].args
    return LayerParts(
        first_norm=norms("first_norm")[0],
        qkv=linears("qkv"),
        heads=[HeadShape(number=tensor.shape[1], size=tensor.shape[3]) for tensor in (q, k, v)],
        head_norms=norms("qkv"),
        is_latent=bool(groups["latent"]),
        output=groups["output"][0],
        attention_norm=next(iter(norms("attention_norm")), None),
        second_norm=norms("second_norm")[0],
        mlp=groups["mixture"][0] if groups["mixture"] else dense_parts(),
        mlp_norm=next(iter(norms("mlp_norm")), None),
    )


def _agrees(fused: FusedForward, call: ModuleCall, fuser: Fuser) -> bool:
    """Run the layer both ways on noise. The same q, k and v must reach attention, and the same output must leave."""
    x = noise(*call.args[0].shape).to(call.args[0])
    args = (x, *call.args[1:])
    kwargs = dict(call.kwargs)
    if fused.is_rotary:
        cos, _ = kwargs[ANGLES]
        kwargs[ANGLES] = tuple(noise(*cos.shape, seed=seed).to(cos) for seed in (1, 2))
    if not fused.fits(x, kwargs.get(ANGLES)):
        return False
    attention_inputs: list[list[Tensor]] = []

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        attention_inputs.append([q.clone(), k.clone(), v.clone()])
        return noise(1, q.shape[2], q.shape[1], v.shape[3], seed=3).to(v), None

    with _without_routing(fused.mixture):
        fused_output = fused.run(by_key(args, kwargs), attend)
        with attention_through(lambda attention: attend(*attention.args)):
            unfused_output = call.module.forward(*args, **kwargs)
    if not isinstance(unfused_output, Tensor) or len(attention_inputs) != 2:
        return False
    fused_qkv, unfused_qkv = attention_inputs
    return all(map(fuser.agrees, [fused_output, *fused_qkv], [unfused_output, *unfused_qkv]))


@contextmanager
def _without_routing(mixture: Mixture | None) -> Iterator[None]:
    """Put a smooth function in a mixture's place, because a difference in rounding could choose other experts."""
    if mixture is None:
        yield
        return

    def stand_in(module: nn.Module, args: tuple[Tensor], output: Any) -> Any:
        smooth = args[0].flip(-1)
        return (smooth, *output[1:]) if mixture.returns_tuple else smooth

    with mixture.module.register_forward_hook(stand_in):
        yield
