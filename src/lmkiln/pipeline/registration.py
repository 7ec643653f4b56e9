"""The register step: a candidate enters the registry with the record of its data, and meets the gate.

It is an effect, so MLflow is asked whether it is done, not the store.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

from lmkiln.data.executor import on_cluster
from lmkiln.data.holdout import sample_rows
from lmkiln.data.rereading import Corpus
from lmkiln.data.templates import load_prompt_format
from lmkiln.evaluation.comparison import NotComparable, as_scores
from lmkiln.evaluation.data_record import BaseRun, DataRecord, Records, stored_records
from lmkiln.evaluation.gate import Entrant, Finding, hold_against, hold_against_start
from lmkiln.evaluation.mix_gate import MixEntrant, hold_mix_against
from lmkiln.evaluation.preference_gate import hold_against_base, hold_against_champion
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.tasks import verdicts
from lmkiln.pipeline.data_records import records_for
from lmkiln.pipeline.evaluation import Evaluated, ScoredPart, numbers, version_scores
from lmkiln.pipeline.preparation import Prepared
from lmkiln.pipeline.request_keys import (
    gate_request,
    model_request,
    recipe_request,
    request_tag,
    standing_tag,
    tokenizer_request,
)
from lmkiln.pipeline.warm_start import WarmStart
from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.store.stage import WouldBuild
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
from lmkiln.tracking.results import log_champion_scores, log_verdict
from lmkiln.tracking.review import CHAMPION_TASKS, nested_metrics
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
    champion_tasks: dict[str, float]
    """The scores of the version that it was held against."""
    cached: bool

    @property
    def promoted(self) -> bool:
        return self.champion == self.version


@dataclass(frozen=True)
class Entry:
    """A candidate, with all that its version is to record."""

    result: Evaluated
    weights: TrainedWeights
    data: Prepared
    warm: WarmStart
    spec: Recipe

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
            verdict = earlier or judge(client, version, partial(self._compare, client, run, version))
            registered = _registered(client, run, version, verdict, cached=bool(earlier))
            log_verdict(version, verdict.outcome, verdict.reason, verdict.champion)
            request, judged = request_tag(self.spec, self.data.inputs), standing_tag(registered.champion)
            if run.data.tags.get(request) != judged:
                client.set_tag(run.info.run_id, request, judged)
        return registered

    def _find(self, client: MlflowClient) -> tuple[Run | None, ModelVersion | None, Verdict | None]:
        """A model whose verdict no longer stands is judged again, as a new version."""
        run = finished_run(client, self.spec.name, self.weights.key, self.result.key)
        version = run and find_version(client, self.spec.name, self.result.model, run.info.run_id)
        verdict = version and verdict_on(client, version)
        if verdict and not verdict_stands(client, version, gate_request(self.spec)):
            return run, None, None
        return run, version, verdict

    def _add_version(self, client: MlflowClient, run: Run) -> ModelVersion:
        model, tokenizer = self.result.model, self.data.tokenizer
        lineage = Lineage(
            conditions=load_prompt_format(model.path).conditions,
            plan=self.weights.plan,
            tokenizer_checksum=tokenizer.checksum,
            tokenizer_counts=tokenizer.counts,
            tokenizer_request=tokenizer_request(self.spec, self.data.inputs),
            model_request=model_request(self.spec, self.data.inputs),
            base_run=self._base_run(),
            file_sizes={
                name: {file.name: file.size for source in part.corpus.sources for file in source.files}
                for name, part in self.result.parts.items()
            },
        )
        parts = {MODEL: model, LINEAGE: stored_lineage(lineage, tokenizer), DATA: stored_records(self._records())}
        score = repr(self.result.bits_per_byte)
        tags = {"holdout_bits_per_byte": score, GATE_TAG: gate_request(self.spec)}
        tags |= parent.tags if (parent := self.data.inputs.parent) else {}
        return add_version(client, self.spec.name, run, parts, tags)

    def _base_run(self) -> BaseRun | None:
        if self.warm.weights:
            return self.warm.history.base_run if self.warm.history else None
        weights, parts = self.weights, self.data.parts
        trained = {name: weights.tokens_of(name) for name in parts}
        return BaseRun(
            plan=weights.plan,
            text_bytes=sum(part.documents.text_bytes for part in parts.values()),
            step_tokens=sum(trained.values()) / weights.steps,
            passes={name: trained[name] / part.tokens.train_tokens for name, part in parts.items()},
        )

    def _compare(
        self, client: MlflowClient, run: Run, candidate: ModelVersion, champion: ModelVersion | None
    ) -> Finding:
        result, gate = self.result, self.spec.gate
        if not champion:
            finding = verdicts.against_start(self._against_start(), result.tasks, result.base_tasks, gate)
        elif WEIGHTS_TAG not in champion.tags:
            raise NotComparable("lmkiln did not register it, and so cannot know what it was trained on")
        else:
            theirs = numbers(version_scores(client, champion, self.data.inputs, self.spec))
            log_champion_scores(client, run, theirs)
            on_holdout = self._against_champion(client, candidate, champion)
            finding = verdicts.against_champion(on_holdout, result.tasks, theirs, int(champion.version), gate)
        return replace(finding, waits=gate.promote == "manual")

    def _against_start(self) -> Finding:
        result, base = self.result, self.result.base_bits_per_byte
        if result.learned_preferences and base:
            return hold_against_base(result.preferences, result.bits_per_byte, base)

        def guessing(part: ScoredPart) -> float:
            bits = part.scores.scored_tokens * math.log2(self.data.tokenizer.vocab_size) + 8 * part.scores.lost_bytes
            return bits / part.scores.scored_bytes

        return hold_against_start(result.bits_per_byte, base, result.mean(guessing))

    def _against_champion(self, client: MlflowClient, candidate: ModelVersion, champion: ModelVersion) -> Finding:
        result, tolerance, device = self.result, self.spec.gate.tolerance, self.spec.train.device
        if result.learned_preferences and not (finding := self._against_start()).wins:
            return finding
        ours = MixEntrant(int(candidate.version), ScoredModel.exported(result.model.path), self._records())
        for name, part in result.parts.items():
            ours.model.remember(ours.records[name].sample, as_scores(part.scores.scores))

        def on_part(ours: Entrant, theirs: Entrant, corpus: Corpus) -> Finding:
            if result.learned_preferences:
                return hold_against_champion(ours, theirs, self._base(ours.record), corpus, tolerance, device)
            return hold_against(ours, theirs, corpus, tolerance, device)

        with on_cluster(self.spec.data.cluster):
            model, records = (
                ScoredModel.exported(model_folder(client, champion)),
                records_for(client, champion, result.lead.corpus),
            )
            theirs = MixEntrant(int(champion.version), model, records, baselines_of(client, champion))
            parts = {name: (part.corpus, part.share) for name, part in result.parts.items()}
            return hold_mix_against(ours, theirs, parts, on_part, tolerance, device)

    def _base(self, record: DataRecord) -> ScoredModel:
        data, scores = self.data, self.result.lead.base
        assert data.inputs.model and scores
        base = ScoredModel.base(data.inputs.model, data.tokenizer, data.tokens, self.result.model.context_length)
        base.remember(record.sample, as_scores(scores.scores))
        return base

    def _records(self) -> Records:
        request = recipe_request(self.spec, self.data.inputs)
        return {
            name: DataRecord.of(part.corpus, sample_rows(part.sample), part.elsewhere, request)
            for name, part in self.result.parts.items()
        }


def _registered(client: MlflowClient, run: Run, version: ModelVersion, verdict: Verdict, cached: bool) -> Registered:
    champion = champion_of(client, version.name)
    standing = int(version.version), verdict.outcome, verdict.reason, champion and int(champion.version)
    tasks = nested_metrics(client.get_run(run.info.run_id)).get(CHAMPION_TASKS, {})
    return Registered(run.info.run_id, run_link(run), *standing, tasks, cached)
