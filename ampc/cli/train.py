"""``ampc train``: run a step over a data set."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from ampc.cli import common


def _panel(panel: str) -> Any:
    def option(text: str, metavar: str = "N") -> Any:
        return typer.Option(help=text, metavar=metavar, rich_help_panel=panel)

    return option


_batches, _rate, _outputs = _panel("Batches"), _panel("Learning rate"), _panel("Outputs")
_held_out = _panel("Evaluation")


def command(
    step: Annotated[Path, typer.Argument(metavar="STEP", help="A step from 'ampc compile'.")],
    data: Annotated[
        list[Path],
        typer.Option(metavar="DATA...", help=".npz, .safetensors or a folder of .npy, by input."),
    ],
    eval_data: Annotated[
        list[Path] | None, typer.Option(metavar="DATA", help="Held-out data to evaluate on.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file of settings; flags win.")
    ] = None,
    steps: Annotated[int | None, _batches("Stop at this step, resumed ones included.")] = None,
    epochs: Annotated[int | None, _batches("Stop after this epoch (1, without --steps).")] = None,
    batch_size: Annotated[int | None, _batches("Rows per step, over all ranks (32).")] = None,
    micro_batches: Annotated[int | None, _batches("Accumulate over N parts of a batch.")] = None,
    shuffle: Annotated[
        bool | None, typer.Option(help="Shuffle each epoch (on).", rich_help_panel="Batches")
    ] = None,
    seed: Annotated[int | None, _batches("For shuffling and dropout (0).")] = None,
    eval_every: Annotated[int | None, _held_out("Steps between evaluations (an epoch).")] = None,
    use_fp16_test: Annotated[
        bool | None,
        typer.Option(
            help="Evaluate in the step's precision, not fp32 (on).", rich_help_panel="Evaluation"
        ),
    ] = None,
    metric: Annotated[
        str | None, _held_out("A function of the model's outputs and the data.", "FILE.py:NAME")
    ] = None,
    keep_best: Annotated[
        bool | None,
        typer.Option(
            help="Export the best evaluation's weights (off).", rich_help_panel="Evaluation"
        ),
    ] = None,
    patience: Annotated[int | None, _held_out("Stop after N evaluations with no new best.")] = None,
    monitor: Annotated[
        str | None,
        _held_out("What decides: loss, accuracy, a metric or min:METRIC (loss).", "NAME"),
    ] = None,
    lr: Annotated[float | None, _rate("Replaces the step's learning rate.", "RATE")] = None,
    schedule: Annotated[str | None, _rate("constant, linear, cosine or step.", "NAME")] = None,
    warmup_steps: Annotated[int | None, _rate("Rise to the rate over N steps.")] = None,
    total_steps: Annotated[int | None, _rate("linear, cosine: their length (the run's).")] = None,
    final_rate: Annotated[
        float | None, _rate("linear, cosine: where they end (0).", "RATE")
    ] = None,
    step_size: Annotated[int | None, _rate("step: steps between decays.")] = None,
    gamma: Annotated[float | None, _rate("step: the factor of a decay (0.1).", "X")] = None,
    checkpoint: Annotated[Path | None, _outputs("Save here, and resume from here.", "DIR")] = None,
    checkpoint_every: Annotated[int | None, _outputs("Steps between checkpoints (500).")] = None,
    export: Annotated[Path | None, _outputs("Write the trained model.", "MODEL")] = None,
    export_dtype: Annotated[
        str | None, _outputs("Convert it to float16, bfloat16 or float32.", "TYPE")
    ] = None,
    save_adapter: Annotated[
        Path | None, _outputs("Write the LoRA adapters, as peft reads them.", "DIR")
    ] = None,
    source: Annotated[
        Path | None, _outputs("The model that was compiled, for exact frozen weights.", "MODEL")
    ] = None,
    log: Annotated[Path | None, _outputs("Write a JSON Lines log.", "FILE")] = None,
    report: Annotated[
        Path | None, _outputs("Write an HTML page of the run's curves.", "FILE")
    ] = None,
    device: common.Device = "auto",
    target: Annotated[
        str | None,
        typer.Option(help="The target to emulate and export for (the step's)."),
    ] = None,
    cuda_graph: Annotated[
        bool | None, typer.Option(help="On CUDA, replay each step with one launch (off).")
    ] = None,
    as_json: common.AsJson = False,
) -> None:
    """Train with a compiled step. Under mpiexec, the ranks share each batch."""
    from ampc.cli import train_job
    from ampc.trainer.ranks import JobError, Ranks
    from ampc.trainer.run_settings import RunSettings

    files = train_job.Files(
        step,
        data,
        eval_data or [],
        config,
        source,
        checkpoint,
        export,
        log,
        report,
        save_adapter,
        metric,
    )
    ranks = Ranks.of_launcher()
    try:
        with ranks.aborting(train_job.explain_failure):
            with ranks.together():
                settings = RunSettings.gather(
                    config,
                    steps=steps,
                    epochs=epochs,
                    batch_size=batch_size,
                    micro_batches=micro_batches,
                    shuffle=shuffle,
                    seed=seed,
                    eval_every=eval_every,
                    use_fp16_test=use_fp16_test,
                    cuda_graph=cuda_graph,
                    keep_best=keep_best,
                    patience=patience,
                    monitor=monitor,
                    checkpoint_every=checkpoint_every,
                    lr=lr,
                    schedule=schedule,
                    warmup_steps=warmup_steps,
                    total_steps=total_steps,
                    final_rate=final_rate,
                    step_size=step_size,
                    gamma=gamma,
                )
            status = train_job.train(files, settings, ranks, device, target, export_dtype, as_json)
    except JobError:
        if ranks.leads:
            raise
        status = 2  # the leader says why
    if status:
        raise typer.Exit(status)
