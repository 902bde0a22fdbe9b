"""What all neural families share. One of them supplies only an objective, and settings for the generator."""

import dataclasses
import math
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch

from worldmodels.codecs.camera import AutoencoderFitConfig
from worldmodels.codecs.layout import ObservationLayout
from worldmodels.codecs.transition import TransitionCodec
from worldmodels.data.transitions import Transitions
from worldmodels.families import paper
from worldmodels.families.base import Family, FitOptions
from worldmodels.families.examples import parse, pixel_examples, training_data
from worldmodels.families.linear_start import start_at_shares, start_simple
from worldmodels.families.objectives import Likelihood
from worldmodels.model.enumerated import few_states
from worldmodels.model.neural import Architecture, Networks, NeuralDynamics
from worldmodels.model.posterior import Posterior
from worldmodels.model.support import Support
from worldmodels.nets.config import GeneratorConfig
from worldmodels.nets.generator import Generator
from worldmodels.nets.paper import PaperConfig, PaperGenerator
from worldmodels.nets.weights import inherit_weights, weights_of
from worldmodels.training.examples import Examples
from worldmodels.training.job import Job
from worldmodels.training.optimiser import MOMENTUM, Optimiser
from worldmodels.training.schedule import Budget
from worldmodels.training.torch_state import standard_torch
from worldmodels.training.trainer import Objective, train

_WHOLE_BATCH, _SITES_A_BATCH = 1024, 4096
_FEW_REALS, _MANY_REALS = 3, 6


class ObjectiveContext(NamedTuple):
    """What an objective is built from, besides its generator."""

    options: FitOptions
    rng: torch.Generator
    device: torch.device
    width: int
    shrinkage: float

    def learning_rate(self, *, times_width: float) -> float:
        """The user's learning rate, or else `times_width / width`."""
        return self.options.learning_rate or times_width / self.width


class NeuralFamily(Family):
    stochastic = True
    has_likelihood = False
    components = 5
    effort, least_share = 1.0, 0.25  # times the usual cap on steps, and the share of it that is always spent
    unused_options: tuple[str, ...] = ()

    @abstractmethod
    def objective(self, generator: Generator, context: ObjectiveContext) -> Objective: ...

    def paper_objective(self, generator: PaperGenerator, context: ObjectiveContext) -> Objective:
        raise ValueError(f"The paper has no {self.name} model. Leave recipe out, or fit one of the paper's families.")

    def prepare(self, generator: Generator, examples: Examples) -> None:
        """Set weights from the data before training, on the CPU."""

    def option_names(self, recipe: str) -> list[str]:
        unused = {*self.unused_options, *(paper.UNUSED_OPTIONS if recipe == "paper" else ())}
        return [field.name for field in dataclasses.fields(FitOptions) if field.name not in unused]

    @standard_torch()
    @torch.enable_grad()
    def fit(self, data: Transitions, options: FitOptions, job: Job, previous: NeuralDynamics | None) -> NeuralDynamics:
        job.inherited = previous.trainers if previous else {}
        camera = AutoencoderFitConfig(options.latents, options.autoencoder_steps, job)
        layout = ObservationLayout.fit(data, previous.codec.layout if previous else None, camera)
        kept = previous if previous and previous.codec.layout.matches(layout) else None
        source, steps = parse(data, layout, np.random.default_rng(job.seed))
        codec = TransitionCodec.fit(steps, layout, data.action_space, kept.codec if kept else None)
        architecture = previous.architecture if previous else self._architecture(data, codec, options)
        networks = Networks(codec, architecture, job.rng("weights"))
        if kept:
            for new, old in zip(*([*n.members, n.payoff] for n in (networks, kept.networks)), strict=True):
                inherit_weights(new, old)

        prepared = training_data(data, source, steps, codec, online=job.online)
        if not kept:
            start_at_shares(networks.payoff, prepared.payoffs)
        if networks.payoff.has_choices:
            _train_payoff(networks.payoff, prepared.payoffs, options, job)
        config = architecture.generator
        examples = (
            pixel_examples(data, codec, config.frames) if isinstance(config, PaperConfig) else prepared.transitions
        )
        for index, member in enumerate(networks.members):
            if member.has_choices:
                self._train(f"{self.name} {index + 1}", member, examples, options, job)

        weights = weights_of(networks)
        networks.cpu().requires_grad_(False)
        has_reals = codec.columns.real_columns or (codec.payoffs.real_columns and not codec.additive_reward)
        is_finite = not (has_reals or isinstance(config, PaperConfig))
        return NeuralDynamics(
            family=self.name,
            stochastic=self.stochastic,
            has_likelihood=self.has_likelihood and layout.lossless,
            action_space=data.action_space,
            codec=codec,
            support=Support.fit(codec, prepared.transitions.rows[0].cells, prepared.inputs),
            architecture=architecture,
            weights=weights,
            posteriors=[
                None if isinstance(config, PaperConfig) else Posterior.fit(m, examples) for m in networks.members
            ],
            few_states=few_states(data, prepared.rows) if is_finite else None,
            trainers={
                name: state.for_model()
                for name, state in (job.inherited | job.states).items()
                if name.startswith(job.section) and (job.section or ":" not in name)
            },
        )

    def _architecture(self, data: Transitions, codec: TransitionCodec, options: FitOptions) -> Architecture:
        signature, payoff = codec.signature, codec.payoff_signature
        generator = GeneratorConfig(
            width=options.width or (128 if len(signature.reals) > _MANY_REALS else 64),
            depth=options.depth,
            components=options.components or self.components,
            window_cells=25 if signature.grid and not signature.grid.single else 100,  # few sites can each see further
        )
        # Few inputs and a few exact answers need only a narrow network, which makes every step quicker.
        is_simple = (
            not (payoff.cells or payoff.reals) and max(len(payoff.numbers), sum(payoff.vocabularies.values())) <= 32
        )
        return Architecture(
            generator=paper.configure(data, codec.layout) if options.recipe == "paper" else generator,
            payoff=GeneratorConfig(width=32 if is_simple else 64, depth=2, components=3, window_cells=1),
            members=options.members,
        )

    def _train(self, name: str, network: Any, examples: Examples, options: FitOptions, job: Job) -> None:
        rng, rows = job.rng(name), len(examples.train)
        context = ObjectiveContext(options, rng, job.device, network.config.width, 0.0)
        if isinstance(network, PaperGenerator):
            objective = self.paper_objective(network.to(job.device), context)
            size = (options.batch_size or paper.BATCH_SIZE) * getattr(objective, "batches_a_step", 1)
            budget = Budget.for_rows(rows, size, steps=options.steps or paper.STEPS)
        else:
            sites = max(1, examples.rows[0].sites.shape[1])
            at_once = rows <= _WHOLE_BATCH and rows * sites <= _SITES_A_BATCH and network.mixture is None
            size = options.batch_size or (_WHOLE_BATCH if at_once else min(256, max(32, _SITES_A_BATCH // sites)))
            work = rows * max(1.0, len(network.signature.reals) / _FEW_REALS)
            budget = Budget.for_rows(work, size, steps=options.steps, effort=self.effort, least=self.least_share)
            self.prepare(network, examples)
            objective = self.objective(network.to(job.device), context._replace(shrinkage=_shrinkage(examples, size)))
        train(name, objective, examples, budget, rng, job)


def _train_payoff(network: Generator, examples: Examples, options: FitOptions, job: Job) -> None:
    """Termination and reward are learned by likelihood in every family."""
    name, rows = "reward and termination", len(examples.train)
    size = _WHOLE_BATCH if rows <= _WHOLE_BATCH and not job.online else 512
    budget = Budget.for_rows(rows, size, steps=None, effort=0.8 if network.mixture else 0.5, least=0.5)
    if options.steps:
        budget = Budget.for_rows(
            rows, size, steps=min(math.ceil(options.steps / (2 if job.online else 1)), budget.most)
        )
    start_simple(network, examples)
    # Ends and rewards hang on rare events, so their inputs need less evidence than the dynamics' do.
    optimiser = Optimiser(network.to(job.device), 1e-2, MOMENTUM, shrinkage=0.3 * _shrinkage(examples, size))
    train(name, Likelihood([optimiser]), examples, budget, job.rng(name), job)


def _shrinkage(examples: Examples, batch_size: int) -> float:
    """The strength of `GroupLassoEmbedding`'s lasso: twice the updates that sampling noise alone would cause."""
    return min(0.25, 2 * math.sqrt(min(batch_size, len(examples.train)) / examples.count))
