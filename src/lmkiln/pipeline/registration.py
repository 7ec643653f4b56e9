"""The register step: a candidate enters the registry with the record of its data, and meets the gate.

It is an effect, so MLflow is asked whether it is done, not the store.
"""

import math
from dataclasses import dataclass
from functools import partial

from lmkiln.data.executor import on_cluster
from lmkiln.data.holdout import sample_rows
from lmkiln.data.templates import load_prompt_format
from lmkiln.evaluation.comparison import NotComparable, as_scores
from lmkiln.evaluation.data_record import DataRecord, stored_record
from lmkiln.evaluation.gate import Entrant, Finding, hold_against, hold_against_start
from lmkiln.evaluation.preference_gate import hold_against_base, hold_against_champion
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.pipeline.data_records import record_for
from lmkiln.pipeline.preparation import Inputs
from lmkiln.pipeline.request_keys import (
    gate_request,
    model_request,
    recipe_request,
    request_tag,
    standing_tag,
    tokenizer_request,
)
from lmkiln.pipeline.training import Evaluated
from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.store.stage import WouldBuild
from lmkiln.tokenizer.stages import TokenizerFiles
from lmkiln.tracking.client import connection, run_link
from lmkiln.tracking.lineage import Lineage, baselines_of, stored_lineage
from lmkiln.tracking.promotion import GATE_TAG, Verdict, judge, verdict_on, verdict_stands
from lmkiln.tracking.registry import (
    DATA,
    LINEAGE,
    MODEL,
    WEIGHTS_TAG,
    MlflowClient,
    ModelVersion,
    Run,
    add_version,
    champion_of,
    find_version,
    model_folder,
)
from lmkiln.tracking.results import log_verdict
from lmkiln.tracking.runs import finished_run
from lmkiln.training.stage import TrainedWeights


@dataclass(frozen=True)
class Registered:
    run_id: str
    link: str
    version: int
    outcome: str
    verdict: str
    champion: int | None
    """The version that has the alias now."""
    cached: bool

    @property
    def promoted(self) -> bool:
        return self.champion == self.version


@dataclass(frozen=True)
class Entry:
    """A candidate, with all that its version is to record."""

    result: Evaluated
    weights: TrainedWeights
    tokenizer: TokenizerFiles
    spec: Recipe
    inputs: Inputs

    def look_up(self) -> Registered:
        with connection() as client:
            run, version, verdict = self._find(client)
            if not (run and version and verdict):
                raise WouldBuild("MLflow has no verdict on this model")
            return _registered(client, run, version, verdict, cached=True)

    def register(self) -> Registered:
        with open_store().lock("register", self.spec.name), connection() as client:
            run, version, earlier = self._find(client)
            if not run:
                raise KilnError("The MLflow run was deleted while it trained. The same command records it again.")
            version = version or self._add_version(client, run)
            verdict = earlier or judge(client, version, partial(self._compare, client, version))
            registered = _registered(client, run, version, verdict, cached=bool(earlier))
            log_verdict(version, verdict.outcome, verdict.reason, verdict.champion)
            request, judged = request_tag(self.spec, self.inputs), standing_tag(registered.champion)
            if run.data.tags.get(request) != judged:
                client.set_tag(run.info.run_id, request, judged)
        return registered

    def _find(self, client: MlflowClient) -> tuple[Run | None, ModelVersion | None, Verdict | None]:
        """A model whose verdict no longer stands is judged again, as a new version."""
        run = finished_run(client, self.spec.name, self.weights.key, self.result.evaluation.key)
        version = run and find_version(client, self.spec.name, self.result.model, run.info.run_id)
        verdict = version and verdict_on(client, version)
        if verdict and not verdict_stands(client, version, gate_request(self.spec)):
            return run, None, None
        return run, version, verdict

    def _add_version(self, client: MlflowClient, run: Run) -> ModelVersion:
        model, tokenizer = self.result.model, self.tokenizer
        lineage = Lineage(
            conditions=load_prompt_format(model.path).conditions,
            plan=self.weights.plan,
            tokenizer_checksum=tokenizer.checksum,
            tokenizer_counts=tokenizer.counts,
            tokenizer_request=tokenizer_request(self.spec, self.inputs),
            model_request=model_request(self.spec, self.inputs),
        )
        parts = {MODEL: model, LINEAGE: stored_lineage(lineage, tokenizer), DATA: stored_record(self._record())}
        score = repr(self.result.evaluation.holdout_bits_per_byte)
        tags = {"holdout_bits_per_byte": score, GATE_TAG: gate_request(self.spec)}
        return add_version(client, self.spec.name, run, parts, tags)

    def _compare(self, client: MlflowClient, candidate: ModelVersion, champion: ModelVersion | None) -> Finding:
        result, scores = self.result, self.result.evaluation
        if result.learned_preferences and result.base:
            bits = scores.holdout_bits_per_byte, result.base.holdout_bits_per_byte
            if not (finding := hold_against_base(result.preferences, *bits)).wins or not champion:
                return finding
        if not champion:
            guessed_bits = scores.scored_tokens * math.log2(self.tokenizer.vocab_size) + 8 * scores.lost_bytes
            guessing = guessed_bits / scores.scored_bytes
            return hold_against_start(scores.holdout_bits_per_byte, result.base_bits_per_byte, guessing)
        if WEIGHTS_TAG not in champion.tags:
            raise NotComparable("lmkiln did not register it, and so cannot know what it was trained on")
        ours = Entrant(int(candidate.version), ScoredModel.exported(result.model.path), self._record())
        ours.model.remember(ours.record.sample, as_scores(scores.scores))
        with on_cluster(self.spec.data.cluster):
            model = ScoredModel.exported(model_folder(client, champion))
            record = record_for(client, champion, result.corpus)
            theirs = Entrant(int(champion.version), model, record, baselines_of(client, champion))
            tolerance, device = self.spec.gate.tolerance, self.spec.train.device
            if result.learned_preferences:
                return hold_against_champion(ours, theirs, self._base(ours.record), result.corpus, tolerance, device)
            return hold_against(ours, theirs, result.corpus, tolerance, device)

    def _base(self, record: DataRecord) -> ScoredModel:
        result = self.result
        assert self.inputs.model and result.base
        base = ScoredModel.base(self.inputs.model, self.tokenizer, result.tokens, result.model.context_length)
        base.remember(record.sample, as_scores(result.base.scores))
        return base

    def _record(self) -> DataRecord:
        result, request = self.result, recipe_request(self.spec, self.inputs)
        return DataRecord.of(result.corpus, sample_rows(result.sample), result.ancestors, request)


def _registered(client: MlflowClient, run: Run, version: ModelVersion, verdict: Verdict, cached: bool) -> Registered:
    champion = champion_of(client, version.name)
    standing = int(version.version), verdict.outcome, verdict.reason, champion and int(champion.version)
    return Registered(run.info.run_id, run_link(run), *standing, cached)
