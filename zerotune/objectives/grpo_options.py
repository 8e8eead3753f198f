"""The options of `--objective grpo`."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, field_validator

from zerotune.objectives.base import ReferenceOptions
from zerotune.objectives.sampling import MOST_GENERATIONS, SamplingOptions
from zerotune.options.fields import Numbers, OnResume, Words, option
from zerotune.toolbox import AgentCode

LOSSES = ("dapo", "grpo", "dr_grpo", "cispo")
_FIXED = OnResume.FIXED
_FREE = OnResume.FREE
_CISPO_LIMIT = 5.0
_SERVER_URL = re.compile(r"https?://([^\s/?#]*@)?([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?(/[^\s?#@]*)?")


def _from_boolean(scale: object) -> object:
    return {"true": "group", "false": "none"}.get(str(scale).lower(), scale)


class GRPOOptions(SamplingOptions, ReferenceOptions):
    """The options of `--objective grpo`."""

    reward_funcs: Words = option(
        (),
        _FREE,
        "Reward functions with TRL's signature, each as FILE.py:FUNCTION, MODULE.FUNCTION or one of TRL's names.",
    )
    parse_completions: bool = option(
        True,
        _FIXED,
        "Give the rewards a chat's reasoning, content and tool calls apart, and keep other special tokens. With false, "
        "they get one text without special tokens.",
    )
    reward_model: str | None = option(
        None, OnResume.SAME_WEIGHTS, "A model whose score is one more reward, after the functions'.", is_path=True
    )
    reward_weights: Numbers = option((), _FIXED, "A weight for each reward. Default: 1 for each.")
    num_generations: int = option(8, _FIXED, "Completions per prompt. Default: 8.", ge=2, le=MOST_GENERATIONS)
    num_generations_eval: int | None = option(
        None, _FREE, "Completions per eval prompt. Default: --num_generations.", ge=1, le=MOST_GENERATIONS
    )
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_from_boolean)] = option(
        "group", _FIXED, "Whose standard deviation divides the advantages."
    )

    tools: Words = option((), _FREE, "Functions that the model may call, each as FILE.py:FUNCTION.")
    environment: str | None = option(
        None, _FREE, "An environment with TRL's interface, as FILE.py:CLASS. Its public methods are tools."
    )
    max_tool_calling_iterations: int | None = option(
        None, _FIXED, "The most turns of an episode whose tool calls are run. Default: no limit.", ge=0
    )
    tool_timeout: float = option(
        60.0, _FREE, "The seconds after which a tool call gets an error as its result. 0 is no limit.", ge=0
    )
    concurrent_tools: bool = option(
        True, _FREE, "Give each episode's blocking calls a thread. With false, they take turns on the main thread."
    )

    loss: str = option("dapo", _FIXED, f"One of {', '.join(LOSSES)}. Default: dapo.")
    beta: float = option(0.0, _FIXED, "The weight of the KL term. Default: 0, which needs no reference model.", ge=0)
    num_iterations: int = option(1, _FIXED, "How often each episode is trained on.", ge=1, le=1024)
    steps_per_generation: int = option(1, _FIXED, "How many steps' prompts are sampled together.", ge=1, le=1024)
    epsilon: float = option(0.2, _FIXED, "The ratio to the policy that sampled is clipped at 1 minus this.", ge=0)
    epsilon_high: float | None = option(
        None,
        _FIXED,
        "It is clipped at 1 plus this, and with cispo at this itself. Default: --epsilon, and with cispo 5.",
        ge=0,
    )
    importance_sampling_level: Literal["token", "sequence"] = option(
        "token", _FIXED, "Whether each token has its own ratio, or each episode has one, as in GSPO."
    )
    mask_truncated_completions: bool = option(False, _FIXED, "Leave episodes that were cut off out of the loss.")

    sampler_url: str | None = option(None, _FREE, "The address of a vLLM or SGLang server that samples the episodes.")
    sampler_timeout: float = option(
        600.0, _FREE, "The seconds for which that server may stay away, before the run stops.", gt=0
    )
    max_staleness: int = option(
        0, _FREE, "How many rounds of sampling the server may run ahead, while training goes on.", ge=0, le=64
    )
    vllm_importance_sampling_correction: bool = option(
        True, _FREE, "With any server, weight the loss by the ratio of the trainer's probabilities to the server's."
    )
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        option("token_truncate", _FREE, "Whose ratio that is, and whether one beyond the limits is clamped or zeroed.")
    )
    vllm_importance_sampling_clip_max: float = option(3.0, _FREE, "The upper limit of that ratio.", gt=0)
    vllm_importance_sampling_clip_min: float = option(0.0, _FREE, "The lower limit of that ratio.", ge=0)

    @field_validator("loss")
    @classmethod
    def _is_known(cls, loss: str) -> str:
        if loss not in LOSSES:
            raise ValueError(f"it should be one of {', '.join(LOSSES)}")
        return loss

    @property
    def has_usable_url(self) -> bool:
        """Whether `sampler_url` is well-formed, and has credentials only where they can be recognized and hidden."""
        return not self.sampler_url or bool(_SERVER_URL.fullmatch(self.sampler_url))

    @property
    def agent(self) -> AgentCode:
        return AgentCode(self.tools, self.environment)

    @property
    def highest_ratio(self) -> float:
        if self.loss == "cispo":
            return _CISPO_LIMIT if self.epsilon_high is None else self.epsilon_high
        return 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)
