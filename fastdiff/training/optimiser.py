"""Adam, with Muon for the convolutions in the `fast` recipe, and the running average of the weights."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fastdiff import ops
from fastdiff.config.training import Hyperparameters

MOMENTUM = 0.9
_WARM_UP_ITERATIONS = 50


class Optimiser:
    """`update_weights` reads its rates from tensors and never waits for the device, so it can be captured."""

    def __init__(self, net: nn.Module, hyperparameters: Hyperparameters) -> None:
        self.hyperparameters = hyperparameters
        self.weights = net.state_dict()
        self.average = {name: tensor.clone() for name, tensor in self.weights.items()}
        device = next(net.parameters()).device

        # Muon takes the 3×3 weights, as (9·C_in, C_out). The stem and head meet pixels, and stay with Adam.
        self.muon, self.momenta, others = [], {}, []
        for name, weight in net.named_parameters():
            if hyperparameters.muon_rate and weight.ndim == 4 and not name.startswith(("stem.", "head.")):
                self.momenta[name] = torch.zeros_like(weight)
                self.muon.append(weight)
            else:
                others.append(weight)
        self.adam_rate, self.muon_rate = torch.zeros((), device=device), torch.zeros((), device=device)
        # torch.optim.Adam keeps the same state, but making one imports the compiler, which takes a second.
        self.adam = [
            (
                w,
                {
                    "exp_avg": torch.zeros_like(w),
                    "exp_avg_sq": torch.zeros_like(w),
                    "step": torch.zeros((), device=device),
                },
            )
            for w in others
        ]

    def set_rates(self, iteration: int, progress: float) -> None:
        is_constant = self.hyperparameters.rate_schedule == "constant"
        scale = 1 if is_constant else min((iteration + 1) / _WARM_UP_ITERATIONS, 1) * (1 - progress)
        self.adam_rate.fill_(scale * self.hyperparameters.adam_rate)
        self.muon_rate.fill_(scale * self.hyperparameters.muon_rate)

    @torch.no_grad()
    @ops.disable_tf32()  # the iteration multiplies a Gram matrix's rounding errors many times over
    def update_weights(self) -> None:
        self._update_with_adam()
        if self.muon:
            momenta = list(self.momenta.values())
            ops.apply_muon_step(
                self.muon, momenta, self.muon_rate, self.hyperparameters.weight_decay, MOMENTUM
            )

    def update_average(self, iteration: int) -> None:
        weight = max(1 - (self.hyperparameters.average_decay or 1), min(1.0, 20 / (iteration + 1)))
        names = [name for name, tensor in self.weights.items() if tensor.is_floating_point()]
        torch._foreach_lerp_(
            [self.average[name] for name in names], [self.weights[name] for name in names], weight
        )

    def _update_with_adam(self) -> None:
        used = [(weight, state) for weight, state in self.adam if weight.grad is not None]
        adam(
            [weight for weight, _ in used],
            [weight.grad for weight, _ in used],  # type: ignore[misc]
            [state["exp_avg"] for _, state in used],
            [state["exp_avg_sq"] for _, state in used],
            [],
            [state["step"] for _, state in used],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=self.hyperparameters.adam_beta2,
            lr=self.adam_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def get_state(self) -> dict[str, Tensor]:
        groups = {"weights": self.weights, "average": self.average, "muon": self.momenta}
        groups |= {f"adam/{index}": state for index, (_, state) in enumerate(self.adam)}
        return {
            f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()
        }

    def restore_state(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.get_state().items():
            if name in state or not name.startswith("adam/"):  # older runs have none for an unused weight
                tensor.copy_(state[name])
