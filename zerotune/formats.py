"""The schemas of the JSON files that zerotune stores. Every later release must still read each of them.

A key marked `NotRequired` is absent from files that have no use for it, or from those of an earlier release. In a
`Lineage`, `migration.records` supplies such keys as the file is read.
"""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic can validate only this one before Python 3.12.

Json = dict[str, Any]
"""A JSON object whose keys are not fixed, such as a DeepSpeed config or a line of metrics."""


class FileEntry(TypedDict):
    """The size and checksum of a file."""

    bytes: int
    xxh3_128: str


Listing = dict[str, FileEntry]
"""The files in a folder, by their relative paths."""


class Best(TypedDict):
    """The checkpoint with the lowest eval loss so far."""

    step: int
    eval_loss: float
    eval_set: NotRequired[str]
    """The digest of the eval examples on which it is the best."""


class Plateau(TypedDict):
    """The lowest eval loss so far, for early stopping."""

    eval_loss: float
    eval_set: str
    evaluations: int
    """How many have followed it."""


class Retained(TypedDict):
    """The checkpoints that rotation leaves alone, and how long the eval loss has not fallen."""

    best: Best | None
    former_bests: NotRequired[list[int]]
    """The steps that were the best on an earlier eval set."""
    plateau: NotRequired[Plateau | None]


class EvaluatedState(Retained):
    """The part of a checkpoint's state that its evaluation changes."""

    observed: bool
    """Whether the evaluation and the sampling that are due at this step have been done."""


class AmendmentContent(TypedDict):
    """What the evaluation of a step found after the step was saved."""

    state: EvaluatedState
    metrics: str
    """Further lines of metrics.jsonl."""


class Amendment(TypedDict):
    """An addition to a checkpoint, with a checksum of its own."""

    content: AmendmentContent
    xxh3_128: str


class Manifest(TypedDict):
    """A checkpoint's manifest.json."""

    format_version: int
    files: Listing
    amendment: NotRequired[Amendment]


class KernelChoice(TypedDict):
    """The kernel that one part of a model runs."""

    part: str
    kernel: str
    seconds: dict[str, float]
    """The time of each kernel's trial, if they were timed."""


CONFUSION_MATRIX = "confusion_matrix"
"""The only key in metrics.jsonl whose value is no number. It holds a classifier's `Confusion.counts`."""


class Lineage(TypedDict):
    """What run.json and every checkpoint of a run have in common."""

    run_id: str
    origin: str | None
    """The path of the checkpoint that --resume_from named."""
    origin_id: NotRequired[str | None]
    identity: Json
    """What a resume must match: options, and digests of the data and the starting weights."""
    options: Json
    """Every option, with the defaults and "auto" values that the run resolved."""
    kernel_choices: NotRequired[dict[str, KernelChoice]]
    """By a digest of the device, the shapes and the versions. A resume repeats those whose digest is the same."""
    commits: NotRequired[dict[str, str]]
    """The commit that the run reads of each model on the hub, by NAME@REVISION."""
    given: NotRequired[list[str]]
    """The names of the options that the run's latest command gave."""
    working_folder: NotRequired[str]
    """Where that command ran, and so where the relative paths among the options start."""
    loading: NotRequired[dict[str, bool]]
    """The fields of `LoadingRules`."""
    tokens: NotRequired[str | None]
    """The name of the folder in tokens/ that holds the run's examples."""
    templates_strings: NotRequired[bool]
    """Whether string rows got the prompt that the export's template writes."""
    token_rules: NotRequired[str | None]
    """For `migration.tokens`: the release that began the run, if that release stored no tokens."""


class StoredPart(TypedDict):
    """One tokenized file or split of a run."""

    name: str
    digest: str
    """What identified its content when it was read."""
    file: str
    counts: Json
    """The fields of `data.counts.Counts`."""


class StoredSource(TypedDict):
    """One value of --dataset_name or --eval_dataset."""

    preprocessor: str
    """Its name, or the digest of the user's own."""
    used: list[StoredPart]
    own_split: list[StoredPart]


class StoredSelection(TypedDict):
    """What one of those two options gave. Its keys are in keys.safetensors."""

    sources: list[StoredSource]
    eval_sources: dict[str, int]


class StoredCorpus(TypedDict):
    """The corpus.json of a folder in tokens/. The folder's name is the checksum of this file."""

    format_version: int
    tokenizer: str
    """The tokenizer's fingerprint."""
    stop_tokens: list[str]
    selections: dict[str, StoredSelection]
    """By the name of the option."""
    files: Listing


class StreamedSource(TypedDict):
    """What one value of --dataset_name was when a stream read it."""

    digest: str
    """Of its files' names and sizes, its weight and its limit."""
    commit: str | None
    """For a data set on the hub."""


class StreamPosition(TypedDict):
    """A checkpoint's stream.json: the shuffle buffer that the run has reached, and its place in it.

    A shard is named by its source's index and its own name within that source.
    """

    sources: list[StreamedSource]
    buffer: int
    """The buffer's number, from 0."""
    passes: int
    """How often all rows had been read before it."""
    spans: list[tuple[str, int, int]]
    """The buffer's rows: each span has a shard, its first row and the row after its last."""
    rows_digest: str
    read: dict[str, int]
    """How many rows of each open shard this and the earlier buffers have taken."""
    finished: list[str]
    """The shards that have been read to their end in this pass."""
    tallies: dict[str, int]
    """For `rows`, `bad` and each key of `data.counts.DROPS` and `REMARKS`, the number of such rows read so far."""
    last: int
    """The sort key of the buffer's last example that has been trained on, or -1."""


class TensorEntry(TypedDict):
    """The shape and dtype of one of the model's tensors."""

    shape: list[int]
    dtype: str


class OptimizerEntry(TypedDict):
    """The part of the optimizer's state that is the same on every rank."""

    kinds: list[str]
    """The names of its tensors, such as exp_avg."""
    scalars: dict[str, float]
    loss_scaler: NotRequired[dict[str, float]]


class CheckpointState(Lineage, EvaluatedState):
    """A checkpoint's state.json."""

    id: str
    step: int
    epoch: float
    ranks: int
    optimizer: OptimizerEntry
    tensors: dict[str, TensorEntry]
    base_digest: NotRequired[str | None]
    """A digest of the stored weights of an adapter's base model."""


class ModelEntry(TypedDict):
    """The model of a run."""

    parameters: int
    trainable: int
    path: str
    """How it ran, such as "packed, sdpa attention, chunked head"."""
    kernels: NotRequired[dict[str, str]]
    """The kernel of each part of it."""


class HardwareEntry(TypedDict):
    """The devices of a run."""

    device: str
    memory_bytes: int
    ranks: int


class DataSummary(TypedDict):
    """The data of a run, in numbers."""

    train_examples: int
    held_out_examples: int
    eval_digest: NotRequired[str]
    """Of the eval examples' tokens. Runs can be ranked together only if they have the same."""
    train_tokens: int
    learned_tokens: int
    lengths: dict[str, int]
    duplicates: int
    held_out_in_train: int
    held_out_prompts_in_train: int
    sources: list[Json]
    """For each file or split, its name and the fields of `data.counts.Counts`."""


RunState = Literal["unfinished", "finished", "diverged", "failed"]


class SweepEntry(TypedDict):
    """One run of a sweep."""

    swept: dict[str, str]
    """Its value of each swept option, as it was typed."""
    options: Json
    """The options that it was asked for, validated, without those that have their default."""
    state: RunState
    problem: str
    """Why it diverged or failed."""


class SweepRecord(TypedDict):
    """A sweep's sweep.json."""

    zerotune_sweep: int
    """The format's version. It comes first, and marks the file as zerotune's."""
    date: str
    """The day on which the sweep began, which all of its runs give to a chat template that prints one."""
    runs: dict[str, SweepEntry]
    """By the name of the subfolder."""


class RunRecord(Lineage):
    """An output folder's run.json."""

    format_version: int
    mode: Literal["train", "measure"]
    steps: int
    planned_steps: NotRequired[int]
    """The steps that the run would have had, if it stopped early."""
    deepspeed: Json
    model: ModelEntry
    versions: dict[str, str]
    hardware: HardwareEntry
    data: DataSummary


class BaseEntry(TypedDict):
    """The base model of an exported adapter."""

    name: str
    digest: str


class ExportOrigin(TypedDict):
    """An export's zerotune.json."""

    format_version: int
    checkpoint: str
    """The `id` of the checkpoint that it was exported from. It is empty for a merge of another program's adapter."""
    step: int
    base: NotRequired[BaseEntry]
    apply_chat_template: NotRequired[bool]
    """It is present if the run `templates_strings`. A run that starts from the export then does too."""
    files: NotRequired[Listing]


class BenchResult(TypedDict):
    """A benchmark's bench.json. docs/benchmarking.md defines the figures."""

    format_version: int
    steps: int
    ranks: int
    seconds_per_step: dict[str, float]
    tokens_per_second: float
    samples_per_second: float
    padding_fraction: float
    computed_tokens_per_second: NotRequired[float]
    shared_fraction: NotRequired[float]
    tflops_per_device: float
    mfu: float
    peak_tflops_per_device: float
    peak_tflops_source: Literal["rated", "measured"]
    peak_memory_bytes: int
    reserved_memory_bytes: NotRequired[int]
    allocator_retries: NotRequired[int]
    phase_seconds: dict[str, float]
    reference_seconds: float
    kernels: NotRequired[dict[str, str]]


class ImageReference(TypedDict):
    """An image in a run's logs, which never hold pixels."""

    name: str
    """As the row has it."""
    path: str
    checksum: str
    """That of the file when the run read it."""


class SavedSample(TypedDict):
    """A line of samples/samples_epoch_N.jsonl."""

    prompt: str
    """It has a label in place of each image."""
    response: str
    images: NotRequired[list[ImageReference]]


class LoggedRollout(TypedDict):
    """A line of rollouts.jsonl, which also begins with the `step`."""

    prompt: str
    completion: str
    reward: float | None


class LabelledTokens(TypedDict):
    """One sequence, as transformers takes it. The label of a token that is not in the loss is -100."""

    input_ids: list[int]
    labels: list[int]


Ending = Literal["stop", "length", "no_room", "call_limit"]
"""Why an episode ended: by itself, with a turn that was cut off, with a result or a reply that did not fit in
--max_completion_length, or at --max_tool_calling_iterations."""


class SavedEpisode(TypedDict):
    """A line of rollouts/step_N.jsonl or rollouts/eval_step_N.jsonl."""

    row: int
    index: int
    """Its place in its group, from 0."""
    source: str
    """The file or the split that has the row."""
    columns: Json
    """The row's other columns."""
    messages: list[Json]
    """The whole conversation. A plain text and its completion are given as a user's and an assistant's message.

    A message with images has typed parts, and each image part has the keys of an `ImageReference`.
    """
    prompt_messages: int
    """How many of the messages are the prompt."""
    tools: list[Json]
    rewards: dict[str, float | None]
    reward: float | None
    advantage: float | None
    """None in an evaluation, and for an objective without rewards."""
    extra: Json
    """What the reward functions have passed to `log_extra`."""
    truncated: bool
    ending: Ending
    failures: int
    """How many of its tool calls failed."""
    sequences: list[LabelledTokens]
    sampler_logps: list[float]
    """If a server has sampled it, one for each token that has a label, in order."""


class LoggedMessage(TypedDict):
    """A message in groups.jsonl."""

    role: str
    content: str
    name: NotRequired[str]
    """The tool whose result it is."""
    reasoning: NotRequired[str]
    calls: NotRequired[list[str]]
    """Each is written as name(arguments)."""
    images: NotRequired[list[ImageReference]]
    """The content has a label in place of each."""


class LoggedEpisode(TypedDict):
    """An episode in groups.jsonl. The keys mean what they do in a `SavedEpisode`."""

    messages: list[LoggedMessage]
    """Those that follow the group's shared prompt."""
    prompt_messages: int
    rewards: dict[str, float | None]
    reward: float | None
    advantage: float | None
    extra: dict[str, str]
    ending: Ending
    failures: int


class LoggedGroup(TypedDict):
    """A line of groups.jsonl. It is for people to read, and any long text in it is clipped."""

    step: int
    row: int
    source: str
    columns: dict[str, str]
    prompt: list[LoggedMessage]
    """The messages with which all of its episodes begin."""
    tools: list[str]
    episodes: list[LoggedEpisode]
    """The best comes first."""
