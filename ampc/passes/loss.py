from ampc.passes.registry import register_composite

register_composite(
    "loss",
    "Find or attach the loss, choose the parameters, and make them and all other state inputs.",
    "import-training",
    "choose-parameters",
    "attach-loss",
)
