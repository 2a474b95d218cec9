"""One training step: the batch, forward, backward and update. On a GPU it is replayed from a graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdiff import ops
from fastdiff.config.training import Hyperparameters
from fastdiff.inference.transfers import upload_array
from fastdiff.methods.base import Method, TrainingBatch
from fastdiff.training.optimiser import Optimiser
from fastdiff.training.processes import Processes


class TrainingStep:
    """Among several processes it is two graphs, with one all-reduce between them.

    DistributedDataParallel would overlap that with the backward pass, but its hooks keep every op in Python.
    """

    def __init__(
        self,
        method: Method,
        plan: ops.Plan,
        hyperparameters: Hyperparameters,
        assemble_batch: Callable[..., TrainingBatch] = TrainingBatch,
        processes: Processes | None = None,
    ) -> None:
        self.plan, self.device, self.parameters = plan, plan.device, list(plan.net.parameters())
        self._assemble_batch = assemble_batch
        self._processes = processes if processes and processes.size > 1 else None
        if self._processes:
            self._processes.broadcast_tensors(plan.net.state_dict().values())
            self._sizes = [parameter.numel() for parameter in self.parameters]
            self._gradients = self.parameters[0].new_empty(sum(self._sizes))
        self.optimiser = Optimiser(plan.net, hyperparameters)
        self.objective = method.create_objective(method.precondition(plan.net.train())).to(self.device)

    def __call__(self, inputs: Sequence[Tensor], iteration: int, progress: float) -> Tensor:
        """The loss of the batch that is assembled from `inputs`. It does not wait for the device."""
        self.optimiser.set_rates(iteration, progress)
        tensors = [x if x.device == self.device else upload_array(x.numpy(), self.device) for x in inputs]
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(iteration)  # for a network's dropout
            if self._processes:
                loss = self.plan.run(self._gather_gradients, *tensors, key="gradients")
                self._processes.average_tensor(self._gradients)
                loss = self.plan.run(self._apply_gradients, loss, key="update")
            else:
                loss = self.plan.run(self._update_weights, *tensors)
        self.optimiser.update_average(iteration)
        return loss

    def _compute_gradients(self, *inputs: Tensor) -> Tensor:
        for parameter in self.parameters:
            parameter.grad = None
        loss = self.objective(self._assemble_batch(*inputs))
        loss.backward()
        return loss.detach()

    def _update_weights(self, *inputs: Tensor) -> Tensor:
        loss = self._compute_gradients(*inputs)
        self.optimiser.update_weights()
        return loss

    def _gather_gradients(self, *inputs: Tensor) -> Tensor:
        loss = self._compute_gradients(*inputs)
        gradients = (torch.zeros_like(x) if x.grad is None else x.grad for x in self.parameters)
        torch.cat([gradient.flatten() for gradient in gradients], out=self._gradients)
        return loss

    def _apply_gradients(self, loss: Tensor) -> Tensor:
        for parameter, gradient in zip(self.parameters, self._gradients.split(self._sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
        self.optimiser.update_weights()
        return loss
