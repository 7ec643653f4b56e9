"""The xlstm package's stack of mLSTM and sLSTM blocks, as a transformers model. Importing this registers it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import xlstm
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

TOKENS_PER_PIECE = 16


class XlstmSlstmConfig(PreTrainedConfig):
    model_type = "xlstm_slstm"

    vocab_size: int = 256
    hidden_size: int = 128
    num_hidden_layers: int = 2
    num_heads: int = 4
    slstm_num_heads: int | None = None  # by default num_heads
    slstm_at: list[int] | None = None  # by default the middle block
    conv_kernel: int = 4
    qkv_proj_blocksize: int = 4
    proj_factor: float = 2.0
    ffn_proj_factor: float = 1.3
    dropout: float = 0.0
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None


@dataclass
class XlstmSlstmOutput(ModelOutput):
    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    cache: dict[str, Any] | None = None


class XlstmSlstmForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = XlstmSlstmConfig

    def __init__(self, config: XlstmSlstmConfig) -> None:
        super().__init__(config)
        self.stack = xlstm.xLSTMLMModel(_stack_config(config))
        self.stack.reset_parameters()
        for block in self.stack.xlstm_block_stack.blocks:
            if isinstance(block, xlstm.sLSTMBlock):
                block.xlstm.slstm_cell.forward = partial(_in_pieces, block.xlstm.slstm_cell)
            else:
                # Each pass then makes a mask of its own length, so the model has no longest text.
                block.xlstm.mlstm_cell.causal_mask = None
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """The package has started its own weights."""

    def get_input_embeddings(self) -> torch.nn.Embedding:
        return self.stack.token_embedding

    def set_input_embeddings(self, embeddings: torch.nn.Embedding) -> None:
        self.stack.token_embedding = embeddings

    def get_output_embeddings(self) -> torch.nn.Linear:
        return self.stack.lm_head

    def set_output_embeddings(self, head: torch.nn.Linear) -> None:
        self.stack.lm_head = head

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        cache: dict[str, Any] | None = None,
        use_cache: bool = False,
        **options: Any,
    ) -> XlstmSlstmOutput:
        """The mask is not used: pad on the right."""
        if use_cache:
            columns = []
            for token in input_ids.split(1, dim=1):
                column, cache = self.stack.step(token, cache)
                columns.append(column)
            logits = torch.cat(columns, dim=1)
        else:
            logits = self.stack(input_ids)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **options)
        return XlstmSlstmOutput(loss=loss, logits=logits, cache=cache)


AutoConfig.register(XlstmSlstmConfig.model_type, XlstmSlstmConfig)
AutoModelForCausalLM.register(XlstmSlstmConfig, XlstmSlstmForCausalLM)


def _stack_config(config: XlstmSlstmConfig) -> Any:
    mlstm = xlstm.mLSTMLayerConfig(
        num_heads=config.num_heads,
        conv1d_kernel_size=config.conv_kernel,
        qkv_proj_blocksize=config.qkv_proj_blocksize,
        proj_factor=config.proj_factor,
    )
    # The CUDA backend needs a CUDA compiler, and orders the weights in a way that the other cannot load.
    slstm = xlstm.sLSTMLayerConfig(
        num_heads=config.slstm_num_heads or config.num_heads, conv1d_kernel_size=config.conv_kernel, backend="vanilla"
    )
    return xlstm.xLSTMLMModelConfig(
        vocab_size=config.vocab_size,
        embedding_dim=config.hidden_size,
        num_blocks=config.num_hidden_layers,
        mlstm_block=xlstm.mLSTMBlockConfig(mlstm),
        slstm_block=xlstm.sLSTMBlockConfig(slstm, xlstm.FeedForwardConfig(proj_factor=config.ffn_proj_factor)),
        slstm_at=[config.num_hidden_layers // 2] if config.slstm_at is None else config.slstm_at,
        context_length=1,
        dropout=config.dropout,
    )


def _in_pieces(cell: Any, gates: torch.Tensor, state: torch.Tensor | None = None) -> tuple[torch.Tensor, Any]:
    """The cell writes every token into one tensor, so its backward pass grows with the square of what it is given."""
    outputs = []
    for piece in gates.split(TOKENS_PER_PIECE, dim=1):
        output, state = type(cell).forward(cell, piece, state)
        outputs.append(output)
    return torch.cat(outputs, dim=2), state
