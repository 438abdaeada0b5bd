"""Train MANAS's controller by REINFORCE on the reward rows, while the child stays as it is."""

import itertools

import torch

from fieldcut.configs.sequence_settings import PolicySettings
from fieldcut.pipeline.sequences.batches import WindowBatch, window_batches
from fieldcut.pipeline.sequences.log_dataset import LogDataset
from fieldcut.pipeline.sequences.network import SequenceNetwork
from fieldcut.pipeline.sequences.ranking import candidate_scores, candidates_of, gains, ranks_of
from fieldcut.pipeline.training.loop import checked, train_step

_MAX_GRADIENT_NORM = 5


class Reinforce:
    def __init__(
        self, network: SequenceNetwork, dataset: LogDataset, settings: PolicySettings, bf16: bool, ensemble: int
    ) -> None:
        self._network, self._settings, self._bf16, self._ensemble = network, settings, bf16, ensemble
        self._lanes, self._rows = (
            dataset.lanes("reward", network.world, network.table_bytes),
            min(settings.rows, dataset.splits["reward"].rows),
        )
        # On a small log the controller would otherwise take longer than the child.
        self._updates = min(settings.updates, -(-dataset.splits["train"].rows // (settings.samples * self._rows)))
        self._parameters = list(network.model.controller.parameters())
        self.optimiser = torch.optim.Adam(self._parameters, settings.learning_rate, betas=(0.0, 0.999), eps=1e-3)
        self.optimiser.register_step_pre_hook(lambda *_: self._clip())

    def improve(self, *seed: int) -> None:
        network = self._network
        network.set_training(False)
        passes = (
            window_batches(self._lanes, ["negatives"], self._rows, (*seed, number)) for number in itertools.count()
        )
        batches = itertools.islice(itertools.chain.from_iterable(passes), self._updates)
        step = train_step(self.loss_share, self._parameters, [self.optimiser], network.world)
        for _ in checked(map(step, batches)):
            pass

    def loss_share(self, batch: WindowBatch) -> torch.Tensor:
        """The controller's loss on a batch.

        Each row tries several architectures, and each is judged against the mean of that row's others.
        """
        model, samples = self._network.model, self._settings.samples
        with torch.no_grad():
            history, keys = candidates_of(self._network, batch)
        if not len(keys):
            return 0 * self._parameters[0].sum()
        repeated = history.repeated(samples)
        architecture, log_probability, entropy = model.controller.explore(repeated)
        with torch.no_grad():
            with torch.autocast(keys.device.type, torch.bfloat16, enabled=self._bf16):
                tries = model(repeated, architecture).float().chunk(samples)
            rewards = torch.stack([self._reward(candidate_scores(self._network, each, keys, batch)) for each in tries])
        advantages = (rewards - rewards.mean(0)).flatten() * (samples / (samples - 1))
        # Summed over the batch, as in the paper, which sets the size of the gradient against Adam's epsilon.
        return -(advantages * log_probability + self._settings.entropy * entropy).sum() / samples

    def _reward(self, scores: torch.Tensor) -> torch.Tensor:
        if self._settings.reward == "ranks":
            return gains(ranks_of(scores)).sum(1)
        return (scores / self._ensemble).log_softmax(1)[:, 0]

    def _clip(self) -> None:
        torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
