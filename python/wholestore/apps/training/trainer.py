"""Training a GNN under DDP from one sharded copy of the graph and its features."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from wholestore.apps.migration import runs as old_runs
from wholestore.apps.training import task_data
from wholestore.apps.training.link_task import LinkTask
from wholestore.apps.training.network import ModelInputs, cache_by_degree, hit_rate
from wholestore.apps.training.report import Display, RunReport
from wholestore.apps.training.saving import (
    RunFolder,
    RunProgress,
    Unsaved,
    open_folder,
    other_data,
    saved_design,
)
from wholestore.apps.training.scores import SCORES, Scores, as_text, merits
from wholestore.apps.training.settings import (
    FANOUTS,
    FANOUTS_OF_TIMED_LINKS,
    Settings,
    StoppedError,
)
from wholestore.apps.training.task import TESTING, TRAINING, VALIDATION, NodeTask, Task
from wholestore.bindings.backend import instruction_set
from wholestore.comm.communicator import job_of
from wholestore.graph.graph import topology_of

WEIGHT_DECAY = 5e-4
SHRINKING_EPS = 1e-3  # Adam hardly moves a row whose gradient is smaller
# Without a number of epochs, a run ends once validation has not risen for both of these.
PATIENT_EPOCHS, PATIENT_STEPS = 2, 100
LEAST_RISE = 1e-3

_PHASES = ("epoch", "sample", "gather", "compute", "validation")


class _Loss(torch.nn.Module):
    """DDP must see all that uses the model's parameters."""

    def __init__(self, task: Task, model: torch.nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, inputs: ModelInputs, labels: torch.Tensor) -> torch.Tensor:
        return self.task.loss(self.model, inputs, labels)


class GnnTrainer:
    def __init__(self, comm: ws.Communicator, settings: Settings) -> None:
        self.comm, self.progress = comm, RunProgress()
        self._stop: ws.StopRequest | None = None
        if settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # as cuBLAS needs for it
            torch.use_deterministic_algorithms(True, warn_only=True)
        data = task_data.load(
            comm, settings, labelled=settings.task == "node", digests=settings.output is not None
        )
        output, task = settings.output, LinkTask if settings.task == "link" else NodeTask
        saved = self._saved = [] if output is None else open_folder(comm, output)
        timed_links = settings.task == "link" and topology_of(data.graph).timed
        usual = FANOUTS_OF_TIMED_LINKS if timed_links else FANOUTS
        fanouts = settings.fanouts or list(saved[-1]["settings"]["fanouts"] if saved else usual)
        self.settings = settings = replace(settings, fanouts=fanouts)
        old_runs.refuse_leak(settings, data)
        design = None if output is None else saved_design(comm, output, saved, settings, data)
        self.task = task(comm, settings, data, design)
        self.train, network = self.task.loaders[TRAINING], self.task.network
        torch.manual_seed(settings.seed)
        self.model = network.make_model().to(comm.device)
        self._loss = DistributedDataParallel(
            _Loss(self.task, self.model),
            process_group=comm.group,
            find_unused_parameters=network.topology.typed,
        )
        rate = settings.learning_rate
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(self.model.parameters(), rate, weight_decay=WEIGHT_DECAY)
        ]
        if learned := list(network.learned.values()):
            eps = SHRINKING_EPS if network.design.shrinks_rows else 1e-8
            self.optimizers.append(ws.optim.Adam(learned, rate, eps=eps))
        for kind, rows in network.rows.items():
            if rows not in learned:
                rows.table.freeze()
            if settings.cache_ratio:
                cache_by_degree(comm, rows.table, network.graph, kind, settings.cache_ratio)
        torch.manual_seed(settings.seed + 1 + comm.rank)  # for dropout

    def run(self) -> RunReport:
        """Collective. With a folder, SIGTERM makes it save and raise `StoppedError`."""
        comm, network, output = self.comm, self.task.network, self.settings.output
        if output is None:
            return self._run(Unsaved(comm, network, self.model))
        with ws.StopRequest(comm) as self._stop:
            try:
                return self._run(RunFolder(comm, output, network, self.model, self.optimizers))
            except StoppedError:
                comm.barrier()  # a launcher ends all ranks once the first has left
                raise

    def _run(self, kept: RunFolder | Unsaved) -> RunReport:
        if self.comm.size > 2:
            self._settle_buckets()
        progress = self.progress = kept.resume()
        if progress.losses and old_runs.is_old(self._saved[0]):
            self._judge_old_best(kept)
        baseline = self._judge_baseline(VALIDATION)
        with self._display() as display:
            while not self._is_done():
                try:
                    self._train_epoch(display)
                    with self._timing("validation"):
                        scores = self._judge(VALIDATION, len(progress.losses))
                except StoppedError:
                    kept.keep_latest(progress)
                    raise
                display.end_epoch(self._end_epoch(scores, baseline))
                if progress.best_epoch == len(progress.scores):
                    kept.keep_best(progress)
                kept.keep_latest(progress)
            display.say("Testing the best model")
        cache_hit_rate = hit_rate(self.task.x.table)
        kept.restore_best()
        return self._report(baseline, cache_hit_rate)

    def _judge_old_best(self, kept: RunFolder | Unsaved) -> None:
        """Release 0.1 kept fewer scores and another MRR, and only its accuracy tells its data."""
        progress, about = self.progress, self._saved[-1]
        kept.restore_best()
        scores = self._judge(VALIDATION, progress.best_epoch - 1)
        kept.resume()
        seeds, examples = (loader.state_dict()["seed_count"] for loader in self.task.loaders[:2])
        cause = old_runs.why_other_seeds(sum(progress.seeds), seeds) or old_runs.why_other_accuracy(
            progress.best["accuracy"], scores["accuracy"], examples
        )
        if cause and old_runs.is_old(about):  # a later checkpoint has a fingerprint
            assert self.settings.output is not None
            raise other_data(self.settings.output, about, f" as it was then: {cause}")
        progress.best = scores

    def _settle_buckets(self) -> None:
        """DDP reorders its buckets after one step, which among three ranks reorders its sums.

        So every start takes a step that changes nothing, and a resumed run rounds as any other.
        """
        self.model.eval()
        self._loss(*self.task.fetch(next(iter(self.train)))).backward()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _display(self) -> Display:
        comm, steps, epochs = self.comm, len(self.train), self.settings.epochs
        nodes = sum(nodes.size for nodes in self.task.network.topology.nodes)
        title = f"{nodes:,} nodes on {comm.size} rank{'s' * (comm.size > 1)}"
        return Display(comm.rank == 0, title, self._steps_done(), epochs and epochs * steps)

    def _steps_done(self) -> int:
        progress, at_once = self.progress, self.settings.batch_size * self.comm.size
        in_this_epoch = math.ceil(sum(seeds for seeds, _ in progress.running) / at_once)
        return len(progress.losses) * len(self.train) + in_this_epoch

    def _signalled(self) -> bool:
        """Collective."""
        return self._stop is not None and self._stop.received()

    def _stopped(self) -> StoppedError:
        return StoppedError(
            f"stopped by SIGTERM after step {self._steps_done():,}, which is saved in "
            f"{self.settings.output}; the same command goes on from there"
        )

    def _is_done(self) -> bool:
        scores = self.progress.scores
        if self.settings.epochs is not None:
            return len(scores) >= self.settings.epochs
        wait = max(PATIENT_EPOCHS, math.ceil(PATIENT_STEPS / len(self.train)))
        return len(scores) > wait and max(scores[-wait:]) < max(scores[:-wait]) + LEAST_RISE

    def _criteria(self, baseline: dict[str, float]) -> list[str]:
        """The score that tells the best epoch, and then those that settle ties.

        The data decides which are defined: there is no AUC of one class, for instance.
        """
        preferred = self.task.network.design.preferred or self.task.preferred
        return [name for name in preferred if name in baseline]

    def _train_epoch(self, display: Display) -> None:
        """What is left of it."""
        comm, running, stopping = self.comm, self.progress.running, False
        place = {"epoch": len(self.progress.losses), "position": sum(n for n, _ in running)}
        self.train.load_state_dict(self.train.state_dict() | place)
        own = running[comm.rank :: comm.size]  # there may have been more ranks, or fewer
        seeds = sum(count for count, _ in own)
        total = torch.tensor(sum(its for _, its in own), dtype=torch.float32, device=comm.device)
        self.model.train()
        batches = iter(self.train)
        with self._timing("epoch"):
            while not stopping:
                with self._timing("sample"):
                    batch = next(batches, None)
                if batch is None:
                    break
                loss = self._step(batch)
                if count := len(batch.input_id):
                    seeds, total = seeds + count, total + loss * count
                display.end_step()
                stopping = self._signalled()
        self._share_sums(seeds, float(total))
        if stopping:
            raise self._stopped()

    def _step(self, batch: ws.Batch) -> torch.Tensor:
        with self._timing("gather"):
            inputs, labels = self.task.fetch(batch)
        with self._timing("compute"):
            loss: torch.Tensor = self._loss(inputs, labels)
            (loss * batch.loss_weight).backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return loss.detach()

    def _share_sums(self, seeds: int, loss: float) -> None:
        """Collective. The seeds that each rank has taken in this epoch, and their summed loss."""
        with job_of(self.comm, "train").vote("train") as vote:
            if not math.isfinite(loss):
                raise ws.InvalidValueError(f"the loss is {loss}; try a lower --learning-rate")
            sums = vote.share((seeds, loss))
        self.progress.running = sums.value

    def _end_epoch(self, scores: dict[str, float], baseline: dict[str, float]) -> str:
        """Returns a line about it."""
        progress, criteria = self.progress, self._criteria(baseline)
        name = criteria[0]
        progress.seeds = [count for count, _ in progress.running]
        loss = sum(its for _, its in progress.running) / sum(progress.seeds)
        progress.running = []
        progress.losses.append(loss)
        progress.scores.append(scores[name])
        if not progress.best or merits(criteria, scores) > merits(criteria, progress.best):
            progress.best_epoch, progress.best = len(progress.scores), scores
        return (
            f"epoch {len(progress.scores)}: loss {loss:.4f}, validation {SCORES[name]} "
            f"{as_text(name, scores[name])} (baseline {as_text(name, baseline[name])})"
        )

    @torch.no_grad()
    def _judge(self, use: int, epoch: int) -> dict[str, float]:
        """A signal ends it, and the next run begins it again."""
        self.model.eval()
        self.task.loaders[use].epoch, scores = epoch, Scores(self.comm)
        for _ in self.task.judge(self.model, use, scores):
            if self._signalled():
                raise self._stopped()
        return scores.result()

    def _judge_baseline(self, use: int) -> dict[str, float]:
        self.task.judge_baseline(use, scores := Scores(self.comm))
        return scores.result()

    def _report(self, baseline: dict[str, float], cache_hit_rate: float | None) -> RunReport:
        comm, progress, x = self.comm, self.progress, self.task.x.table
        epochs = len(progress.losses)
        times = {f"{phase}_seconds": progress.seconds[phase] / epochs for phase in _PHASES}
        return RunReport(
            test=self._judge(TESTING, 0),
            validation=progress.best,
            baseline_test=self._judge_baseline(TESTING),
            baseline_validation=baseline,
            baseline=self.task.baseline,
            ranked=self.task.ranked,
            best_epoch=progress.best_epoch,
            chosen_by=self._criteria(baseline)[0],
            losses=progress.losses,
            validation_scores=progress.scores,
            cache_hit_rate=cache_hit_rate,
            ranks=comm.size,
            gpu_ranks=sum(peer.gpu is not None for peer in job_of(comm, "train").peers),
            shares=[count / sum(progress.seeds) for count in progress.seeds],
            device=comm.device.type,
            memory_type=x.memory_type,
            memory_location=x.memory_location,
            instruction_set=instruction_set(),
            **times,
        )

    @contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        start, seconds = time.perf_counter(), self.progress.seconds
        yield
        job_of(self.comm, "train").runtime.synchronize()
        seconds[phase] = seconds.get(phase, 0) + time.perf_counter() - start
