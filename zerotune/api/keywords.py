"""The keywords of the Python API, for editors and type checkers. `make options` writes this file."""

import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

import datasets
import pandas
import peft
import transformers

Name: TypeAlias = str | os.PathLike[str]
ModelInput: TypeAlias = Name | transformers.PreTrainedModel | peft.PeftModel
TokenizerInput: TypeAlias = Name | transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin
Streamed: TypeAlias = datasets.IterableDataset | datasets.IterableDatasetDict
Table: TypeAlias = datasets.Dataset | datasets.DatasetDict | pandas.DataFrame
OneSource: TypeAlias = Name | Table | Streamed | Sequence[Mapping[str, Any]]
DataInput: TypeAlias = OneSource | Sequence[OneSource] | Mapping[str, OneSource]
Function: TypeAlias = str | Callable[..., Any]


class Keywords(TypedDict, total=False):
    """Each is also a flag. A call also takes the keys of TRL's recipes."""

    model: ModelInput | None
    """A hub id, a folder, or a loaded model, which is left as it is."""
    tokenizer: TokenizerInput | None
    """Default: the model's."""
    dataset: DataInput | None
    """The training data."""
    train_dataset: DataInput | None
    """The same as `dataset`."""
    output_dir: Name | None
    """The run's output folder. Default: runs/MODEL-DATA."""
    deepspeed_config: str | None
    """A DeepSpeed JSON file, or one of zero3, zero3_offload, zero3_offload_params and zero2."""
    seed: int | None
    """Seeds the order of examples, the eval split, new weights and dropout."""
    batch_size: int | None
    """Examples per optimizer step, over all ranks. The DeepSpeed JSON may set it."""
    drop_last: bool | None
    """Leave out an epoch's last step if it has fewer examples than the others."""
    num_train_epochs: float | None
    """Passes over the training data."""
    max_steps: int | None
    """Optimizer steps to run. With -1, --num_train_epochs decides."""
    eval_steps: int | None
    """Evaluate every N steps, as well as before the first and after the last."""
    eval_epochs: int | None
    """Evaluate every N epochs."""
    early_stopping_patience: int | None
    """End the run once N evaluations in a row have not lowered the eval loss. It implies --keep_best. 0 turns this
    off."""
    eval_batch_size: int | None
    """The most eval examples in one micro-batch."""
    follow_trainer: bool | None
    """Take the order of examples, the warm-up and LoRA's defaults from TRL and transformers' Trainer. Their recipes
    turn this on."""
    verbose: bool | None
    """Show the libraries' warnings and logs."""
    model_name: ModelInput | None
    """A hub id or a folder."""
    model_revision: str | None
    """A branch, tag or commit of the hub model."""
    tokenizer_name: TokenizerInput | None
    """A hub id or a folder. Default: the model's."""
    rope_scaling: Mapping[str, Any] | None
    """Extend the model's context by scaling its rotary embeddings, as in '{"rope_type": "yarn", "factor": 4}'. The
    export's config carries it."""
    trust_remote_code: bool | None
    """Run the Python code that comes with a model or a run."""
    ignore_tensors: str | None
    """A regular expression for stored tensors that a model has no place for, and does not need."""
    random_init: bool | None
    """Build the model from its config alone, with random weights."""
    special_tokens: str | Sequence[str] | None
    """Tokens to add to the vocabulary."""
    trainable: str | None
    """Train only the parameters whose name contains a match of this regular expression."""
    train_vision: bool | None
    """Train the vision tower and its projector too, in full or with LoRA as the rest of the model."""
    router_loss_weight: float | None
    """The weight of an MoE's load-balancing loss. Default: the model's."""
    dataset_name: DataInput | None
    """Hub ids, files or folders, each with optional settings: SOURCE::weight=2,limit=1000."""
    eval_dataset: DataInput | None
    """The eval data. Default: a source's own validation split, or else rows that are held out."""
    eval_split: Literal["validation", "test", "none"] | None
    """A source's own split to evaluate on. If it has none, --eval_fraction applies."""
    eval_fraction: float | None
    """The fraction of rows held out for evaluation. With 0, a source's own split is not used either. Default: 0.05,
    and at most 1,000 rows."""
    eval_rows: int | None
    """The number of rows held out for evaluation, in place of --eval_fraction."""
    preprocessor: Function | None
    """auto, the name of a format or of an entry point, or FILE.py:FUNCTION."""
    columns: str | Sequence[str] | None
    """OURS=THEIRS reads zerotune's field OURS from your column THEIRS. OURS= ignores a column."""
    chat_template: Name | None
    """A chat template in place of the tokenizer's: a Jinja file, its text, another model's id or folder, or chatml."""
    chat_template_kwargs: Mapping[str, Any] | None
    """Variables for the chat template, as JSON, such as {"enable_thinking": false}. A column of this name overrides
    them for its row."""
    chat_sequences: Literal["per_turn", "whole"] | None
    """per_turn trains each assistant turn after the prompt that it has at inference. whole renders a conversation
    once, so earlier turns are trained as the template shows them in the history."""
    stop_tokens: str | Sequence[str] | None
    """The tokens that end a turn, besides EOS. Default: the model's and the chat template's."""
    chat_template_date: datetime.date | None
    """The date, as YYYY-MM-DD, for a chat template that prints one. Default: the day on which the run began."""
    apply_chat_template: bool | None
    """Treat string prompts and answers as user and assistant turns. Default: only instruction rows, such as Alpaca's,
    and only if the model has a chat template."""
    system_prompt: str | None
    """A system message for each row that has none. It makes conversations of string rows."""
    max_length: int | None
    """The most tokens in a sequence. A longer answer is truncated. Default: the model's context length."""
    document_length: int | None
    """The most tokens in a piece of a document. Default: --max_length if that is given, and otherwise 2,048."""
    drop_long_rows: bool | None
    """Drop a row that is over --max_length, and do not truncate it."""
    max_prompt_length: int | None
    """The most tokens in a prompt. A longer one is truncated on the left."""
    streaming: bool | None
    """Read and tokenize the training data while training, and not before. It needs --max_steps."""
    shuffle_buffer: int | None
    """With --streaming, the number of rows that are shuffled together."""
    max_examples: int | None
    """Use only the first N training examples. Later rows are not tokenized."""
    max_eval_examples: int | None
    """Use at most N eval examples."""
    desirable_share: float | None
    """Train on this fraction of the desirable rows."""
    undesirable_share: float | None
    """Train on this fraction of the undesirable rows."""
    min_rating: float | None
    """Of rated answers, those with at least this rating are the good ones."""
    image_root: Name | None
    """The folder that the rows' image paths start from. Default: the data file's."""
    fetch_images: bool | None
    """Download the images that rows give as URLs, once, before training."""
    max_pixels: int | None
    """Lower the processor's limit on an image's size to this many pixels. The export's processor keeps it."""
    no_shuffle: bool | None
    """Train in file order."""
    skip_bad_rows: bool | None
    """List the rows that cannot be read, and train without them."""
    encoding: str | None
    """The text encoding of all data files. FILE::encoding=NAME sets one's."""
    objective: Literal["sft", "csft", "dpo", "kto", "reward", "classify", "ppo", "grpo", "distill"] | None
    """What to train for. Default: sft for single rows, dpo for pair rows, kto for labelled rows, classify for
    classification rows."""
    ref_model: ModelInput | None
    """[dpo, kto, ppo, grpo] The reference model, which must have the same vocabulary. Default: the starting model."""
    loss: Function | None
    """[dpo] One of sigmoid, ipo, hinge, robust, apo_zero, apo_down, simpo, slic, orpo, or FILE.py:FUNCTION. [grpo]
    One of dapo, grpo, dr_grpo, cispo. Default: dapo."""
    beta: float | None
    """[dpo] The loss's beta. Default: 0.1, but 2.0 for simpo and 1.0 for slic. [kto] The loss's beta. Default: 0.1.
    [grpo] The weight of the KL term. Default: 0, which needs no reference model."""
    label_smoothing: float | None
    """[dpo] The fraction of pairs that are assumed to be flipped, for sigmoid, robust, simpo."""
    simpo_margin: float | None
    """[dpo] The target margin of simpo, in log-prob per token (gamma / beta)."""
    slic_lambda: float | None
    """[dpo] The weight of slic's term on the chosen answer."""
    sft_weight: float | None
    """[dpo, distill] Add the SFT loss on the answers, or on the chosen ones, with this weight."""
    desirable_weight: float | None
    """[kto] The weight of desirable rows in the loss."""
    undesirable_weight: float | None
    """[kto] The weight of undesirable rows in the loss."""
    kto_zero_baseline: bool | None
    """[kto] Use 0 as the KL baseline, which saves one forward pass per step."""
    classes: str | Sequence[str] | None
    """[classify] The classes, in the order of the head's outputs. Labels from 0 on may stand for them. Default: those
    of a trained classifier or of a ClassLabel column, or else the training data's labels, sorted."""
    reward_model: ModelInput | None
    """[ppo] The model that scores the answers. Default: a reward of +1 or -1, from the row's label. [grpo] A model
    whose score is one more reward, after the functions'."""
    ppo_gamma: float | None
    """[ppo] The discount factor."""
    ppo_lambda: float | None
    """[ppo] The lambda of generalized advantage estimation."""
    ppo_clip: float | None
    """[ppo] The probability ratio is clipped to 1 plus or minus this."""
    ppo_value_weight: float | None
    """[ppo] The weight of the value loss."""
    ppo_kl_weight: float | None
    """[ppo] The weight of the KL term."""
    ppo_kl: Literal["k3", "log_ratio"] | None
    """[ppo] The KL term. k3 is never negative, and is 0 at the reference. log_ratio is that of HALOs, and has no
    minimum."""
    max_completion_length: int | None
    """[grpo, distill] The most tokens in a completion, with all its turns and tool results."""
    temperature: float | None
    """[grpo, distill] The temperature of sampling."""
    top_p: float | None
    """[grpo, distill] Sample only from the likeliest tokens whose probabilities add up to this."""
    top_k: int | None
    """[grpo, distill] Sample only from this many likeliest tokens. 0 is all."""
    stop_strings: str | Sequence[str] | None
    """[grpo, distill] Texts that end a turn as a stop token does. The turn keeps them."""
    save_rollouts: bool | None
    """[grpo, distill] Keep every episode, with its tokens and rewards, in the folder rollouts/."""
    reward_funcs: Function | Sequence[Function] | None
    """[grpo] Reward functions with TRL's signature, each as FILE.py:FUNCTION, MODULE.FUNCTION or one of TRL's names."""
    parse_completions: bool | None
    """[grpo] Give the rewards a chat's reasoning, content and tool calls apart, and keep other special tokens. With
    false, they get one text without special tokens."""
    reward_weights: float | Sequence[float] | None
    """[grpo] A weight for each reward. Default: 1 for each."""
    num_generations: int | None
    """[grpo] Completions per prompt. Default: 8. [distill] Completions per prompt with --on_policy. Default: 1."""
    num_generations_eval: int | None
    """[grpo] Completions per eval prompt. Default: --num_generations."""
    scale_rewards: Literal["group", "batch", "none"] | None
    """[grpo] Whose standard deviation divides the advantages."""
    tools: Function | Sequence[Function] | None
    """[grpo] Functions that the model may call, each as FILE.py:FUNCTION."""
    environment: Function | Mapping[str, Callable[[], object]] | None
    """[grpo] An environment with TRL's interface, as FILE.py:CLASS. Its public methods are tools."""
    max_tool_calling_iterations: int | None
    """[grpo] The most turns of an episode whose tool calls are run. Default: no limit."""
    tool_timeout: float | None
    """[grpo] The seconds after which a tool call gets an error as its result. 0 is no limit."""
    concurrent_tools: bool | None
    """[grpo] Give each episode's blocking calls a thread. With false, they take turns on the main thread."""
    num_iterations: int | None
    """[grpo] How often each episode is trained on."""
    steps_per_generation: int | None
    """[grpo] How many steps' prompts are sampled together."""
    epsilon: float | None
    """[grpo] The ratio to the policy that sampled is clipped at 1 minus this."""
    epsilon_high: float | None
    """[grpo] It is clipped at 1 plus this, and with cispo at this itself. Default: --epsilon, and with cispo 5."""
    importance_sampling_level: Literal["token", "sequence"] | None
    """[grpo] Whether each token has its own ratio, or each episode has one, as in GSPO."""
    mask_truncated_completions: bool | None
    """[grpo] Leave episodes that were cut off out of the loss."""
    sampler_url: str | None
    """[grpo] The address of a vLLM or SGLang server that samples the episodes."""
    sampler_timeout: float | None
    """[grpo] The seconds for which that server may stay away, before the run stops."""
    max_staleness: int | None
    """[grpo] How many rounds of sampling the server may run ahead, while training goes on."""
    vllm_importance_sampling_correction: bool | None
    """[grpo] With any server, weight the loss by the ratio of the trainer's probabilities to the server's."""
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] | None
    """[grpo] Whose ratio that is, and whether one beyond the limits is clamped or zeroed."""
    vllm_importance_sampling_clip_max: float | None
    """[grpo] The upper limit of that ratio."""
    vllm_importance_sampling_clip_min: float | None
    """[grpo] The lower limit of that ratio."""
    teacher_model: ModelInput | None
    """[distill] The model to learn from, which must have the same tokens."""
    teacher_top_k: int | None
    """[distill] How many of the teacher's likeliest tokens to keep per position."""
    on_policy: bool | None
    """[distill] Learn on the student's own completions, by the reverse KL divergence."""
    optimizer: Literal["adamw", "adamw_8bit", "rmsprop"] | None
    """adamw_8bit needs the quant extra."""
    learning_rate: float | None
    """The peak learning rate. Default: the objective's, or ten times that with LoRA."""
    lr_scheduler: Literal["cosine", "linear", "constant", "inverse_sqrt"] | None
    """How the learning rate decays after warm-up."""
    min_lr: float | None
    """The learning rate that the cosine and linear schedules decay to."""
    warmup: float | None
    """Warm-up steps, or if below 1, their fraction of all steps."""
    shorten_warmup: bool | None
    """Shorten a warm-up that is longer than the run to a tenth of it."""
    weight_decay: float | None
    """Weight decay, which applies only to matrices."""
    adam_betas: float | Sequence[float] | None
    """Adam's beta1 and beta2."""
    adam_eps: float | None
    """The optimizer's epsilon."""
    max_grad_norm: float | None
    """Clip the gradient to this norm; 0 turns clipping off. The DeepSpeed JSON may set it."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] | None
    """auto means bf16 on a GPU that has it, fp16 with loss scaling on other GPUs, and fp32 on a CPU."""
    micro_batch_tokens: int | None
    """The most tokens that a micro-batch computes, with a shared prefix counted once. A longer example runs alone.
    Default: chosen for the data and the device's memory."""
    gradient_checkpointing: Literal["all", "none", "auto"] | int | None
    """The layers with gradient checkpointing: all (or true), none (or false), a number, or auto for the fastest that
    fits. Default: auto on a GPU, all on a CPU."""
    mlp_tile_tokens: Literal["auto"] | int | None
    """In a longer micro-batch, the MLPs run on this many tokens at a time. 0 turns tiling off, and auto uses it only
    if the longest example needs it."""
    activation_offloading: Literal["auto", "true", "false"] | None
    """Keep the checkpointed layers' inputs in host memory until the backward pass. auto does so only for the
    micro-batches that would not fit otherwise."""
    sequence_parallel: Literal["auto"] | int | None
    """The number of ranks that divide each micro-batch's tokens among them. 1 turns this off, and auto divides only
    long examples, where they would not fit or would leave ranks idle."""
    check_memory: bool | None
    """Refuse to start a run that does not fit the device's memory."""
    attention: Literal["auto", "flash", "sdpa"] | None
    """auto means a flash attention kernel where one can run, and otherwise sdpa."""
    layout: Literal["auto", "packed", "padded"] | None
    """auto means packed if the model passes the self-check, and otherwise padded."""
    prefix_sharing: bool | None
    """Compute a prefix once if several sequences of a micro-batch start with it, such as a system prompt."""
    prefix_across_ranks: bool | None
    """Divide the prefix that a whole step shares among the ranks, which then exchange its keys and values."""
    kernels: Literal["auto", "compiled", "off"] | None
    """The fused kernels for LoRA, norms, rotary embeddings, gates and the loss. auto times them on a GPU and keeps
    the faster ones, and on a CPU fuses only LoRA. compiled uses all that pass their check, and off none."""
    disable_kernels: str | Sequence[str] | None
    """Kernels that are not to be tried: any of fused-linear, fused-layers, fused-head, fused-fp8, flash-attn-3,
    flash-attn-4, cudnn, fla."""
    shard_frozen_weights: Literal["auto", "true", "false"] | None
    """Whether ZeRO-3 shards a frozen model: LoRA's base, a reference model, a reward model or a teacher. auto does so
    only if it does not fit whole on each rank."""
    fp8: bool | None
    """Run the decoder layers' base matmuls in fp8, which changes the result. It needs a GPU from Ada or Hopper on."""
    lora_r: int | None
    """LoRA's rank. With 0, the model's own weights train."""
    lora_alpha: float | None
    """LoRA's scale is alpha / r. Default: twice the rank."""
    lora_dropout: float | None
    """Dropout on the adapter's input."""
    lora_targets: str | Sequence[str] | None
    """The names of the modules to adapt. Default: every linear layer and expert, but no router or LM head."""
    lora_target_parameters: str | Sequence[str] | None
    """The names of bare parameters to adapt, such as fused experts."""
    use_rslora: bool | None
    """Scale LoRA by alpha / sqrt(r), which keeps high ranks stable."""
    modules_to_save: str | Sequence[str] | None
    """The names of modules that train in full beside the adapter."""
    load_lora_from: Name | None
    """A peft adapter to continue training. The reference model includes it."""
    load_in_4bit: bool | None
    """Keep the frozen model in NF4 with double quantization. It needs LoRA and the quant extra."""
    checkpoint_steps: int | None
    """Save every N steps. The last step is always saved."""
    checkpoint_epochs: int | None
    """Save every N epochs."""
    checkpoint_minutes: float | None
    """Save every N minutes; 0 turns this off."""
    keep_checkpoints: int | None
    """How many of the newest checkpoints to keep."""
    keep_best: bool | None
    """Also keep the checkpoint with the lowest eval loss, as the run's result, and export it to best/."""
    background_save: bool | None
    """Write checkpoints from a snapshot in host memory, if there is room for one, while training continues."""
    save_only_model: bool | None
    """Leave the optimizer state out of checkpoints. A resume resets it."""
    allow_changed_data: bool | None
    """Resume although the training data has changed, and say what changed."""
    resume_from: Name | None
    """A checkpoint to resume from, in place of the newest."""
    override_checkpoints: bool | None
    """Start from scratch, and move the folder's earlier run aside."""
    max_minutes: float | None
    """Save and exit with status 75 after this many minutes."""
    hang_minutes: float | None
    """End a run of several ranks, with its last step saved, once it has not moved for this long."""
    push_to_hub: str | None
    """Upload the result to this Hugging Face repository when the run ends."""
    hub_revision: str | None
    """The branch that --push_to_hub uploads to. Default: main."""
    hub_private_repo: bool | None
    """Whether a repository that --push_to_hub creates is private."""
    sample_prompts: OneSource | None
    """A data file of prompts to answer before training and after each epoch."""
    sample_max_new_tokens: int | None
    """The most tokens to generate per answer."""
    override_base: bool | None
    """Generate the starting model's samples again, although an earlier run in the folder has them."""
    bench_start: int | None
    """Benchmark: skip this many steps, time --bench_steps steps, and stop. -1 turns this off."""
    bench_steps: int | None
    """The number of steps to time."""
    profile_start: int | None
    """Profile: skip this many steps, trace --profile_steps steps, and stop. -1 turns this off."""
    profile_steps: int | None
    """The number of steps to trace."""
    report_to: str | Sequence[str] | None
    """Where to log, besides metrics.jsonl: any of wandb, tensorboard, mlflow, or none."""
    run_name: str | None
    """The run's name in W&B and MLflow."""
    wandb_name: str | None
    """Log to Weights & Biases, as a run with this name."""
    wandb_project: str | None
    """Log to this W&B project. Default: $WANDB_PROJECT, or zerotune."""
    wandb_entity: str | None
    """The W&B team or user."""
