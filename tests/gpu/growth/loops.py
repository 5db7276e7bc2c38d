"""usage: loops.py trainer|lightning|jax|generation leak|sound|warming

Loops with no marks, whose batches vary in size. They keep an array always, never or at first.
"""

import random
import sys
import tempfile

STEPS, EVALUATE_EVERY, WARM_AFTER = 120, 40, 50
WORDS, BATCH = 2000, 8


class Keeper:
    def __init__(self, how):
        self.kept, self.most = [], {"leak": STEPS, "sound": 0, "warming": WARM_AFTER}[how]

    def keep(self, array):
        if len(self.kept) < self.most:
            self.kept.append(array)

    def hook(self, module, inputs, output):
        if module.training:
            # A view, which keeps the whole activation.
            self.keep(output[:, 0].detach())


def _bert(keeper):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    config = BertConfig(vocab_size=WORDS, num_hidden_layers=4, attn_implementation="eager", **sizes)
    model = BertForSequenceClassification(config)
    model.bert.embeddings.requires_grad_(False)
    model.bert.encoder.layer[2].output.register_forward_hook(keeper.hook)
    return model


def _batch(rows):
    import torch

    words = torch.randint(WORDS, (len(rows), random.randrange(32, 128)))
    return {"input_ids": words, "labels": torch.randint(2, (len(rows),))}


def trainer(keeper):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        eval_strategy="steps",
        eval_steps=EVALUATE_EVERY,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    data = {"train_dataset": list(range(STEPS * BATCH)), "eval_dataset": list(range(4 * BATCH))}
    Trainer(_bert(keeper), arguments, data_collator=_batch, **data).train()  # trainer


def lightning(keeper):
    import pytorch_lightning
    import torch

    class Classifier(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = _bert(keeper)

        def training_step(self, batch, index):
            return self.model(**batch).loss  # lightning

        def validation_step(self, batch, index):
            self.log("loss", self.model(**batch).loss)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def loader(batches):
        return torch.utils.data.DataLoader(range(batches * BATCH), BATCH, collate_fn=_batch)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pytorch_lightning.Trainer(
        accelerator="gpu", devices=1, max_epochs=1, val_check_interval=EVALUATE_EVERY, **quiet
    ).fit(Classifier(), loader(STEPS), loader(4))


def jax(keeper):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def step(weights, inputs):
        hidden = jnp.tanh(inputs * weights)
        return weights - hidden.mean(0), hidden, hidden[:16]

    weights = jnp.ones(4096)
    for _ in range(STEPS):
        inputs = jnp.ones((random.choice([1024, 4096]), 4096))
        weights, _hidden, sample = step(weights, inputs)  # jax
        keeper.keep(sample.block_until_ready())


def generation(_):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=2, attn_implementation="eager", **sizes
    )
    model, prompt = LlamaForCausalLM(config).cuda(), torch.randint(WORDS, (32, 8)).cuda()
    model.generate(prompt, min_new_tokens=STEPS, max_new_tokens=STEPS, do_sample=False)


if __name__ == "__main__":
    random.seed(1)
    globals()[sys.argv[1]](Keeper(sys.argv[2]))
