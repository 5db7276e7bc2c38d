"""Memory by role, and that a program finishes once it has taken the report's advice."""

import json
import textwrap

TRAINING = """
from training import *
def train(weights_mib, batch_mib, optimizer=torch.optim.AdamW, checkpointed=False):
    model = Model(weights_mib)
    model.checkpointed, optimizer = checkpointed, optimizer(model.parameters())
    for _ in range(2):
        model(batch(batch_mib)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def program(text):
    return TRAINING + textwrap.dedent(text)


def test_roles_agree_with_the_tensors_and_count_a_storage_once(torch):
    text = """
        model = torch.nn.ModuleDict({"body": Model(80), "head": Layer(16 * MIB), "tied": Layer(4)})
        model.tied.weight = model.head.weight
        optimizer = torch.optim.Adam(model.body.parameters())
        model.head(model.body(batch(1))).sum().backward()
        optimizer.step()
        view, data = model.head.weight[:100].detach(), batch(10)
        loss = model.body(batch(2)).sum()
        account = ebbtide.why()
        roles = account["cards"][0]["roles"]
        expected = {"parameters": 96, "gradients": 96, "optimizer_state": 160}
        for role, mib in (expected | {"saved_activations": 80, "other": 10}).items():
            assert abs(roles[f"{role}_bytes"] - mib * MIB) < MIB / 10, (role, roles)
        modules = [(it["name"], it["class"], it["size_bytes"] >> 20) for it in roles["modules"]]
        assert modules == [("model.body.layers", "Sequential", 320), ("model.head", "Layer", 32)]
        for text in (str(account), account._repr_html_()):
            assert "PyTorch by role: 96.0 MiB parameters, 96.0 MiB gradients, 160.0 MiB" in text
    """
    torch.under_run(program(text)).passed_quietly()


def test_a_model_behind_private_attributes_goes_by_its_class(torch):
    torch.under_run("""
        from training import *
        class Trainer: pass
        trainer = Trainer()
        trainer._connector = [Model(1)]
        assert ebbtide.why()["cards"][0]["roles"]["modules"][0]["name"] == "Model.layers"
    """)


def test_training_gets_advice_from_the_cause(torch):
    text = """
        # The optimiser's state does not fit.
        report, ways = advice_for(lambda: train(300, 1))
        assert "600.0 MiB for AdamW's state" in report and "`model.layers`" in report, report
        lighter, ((action, spill_bytes),) = ways
        assert (lighter, action) == ([("lighter_optimizer",)], "spill"), ways
        train(300, 1, torch.optim.Adafactor)
        print(spill_bytes)

        # The activations do not.
        report, ways = advice_for(lambda: train(20, 32))
        assert ways == [[("smaller_batch",)], [("checkpoint",)]], report
        train(20, 16)
        train(20, 32, checkpointed=True)

        # They fail first, but a smaller batch alone would not do.
        report, ways = advice_for(lambda: train(300, 32))
        assert ways[0] == [("lighter_optimizer",), ("smaller_batch",)], report
        train(300, 4, torch.optim.Adafactor)

        # Not even the gradients fit.
        report, ways = advice_for(lambda: train(600, 1))
        assert [way[0][0] for way in ways] == ["spill"], report
        assert ways[0][0][1] > 5 * 600 * MIB - GIB

        # An earlier model has been forgotten, and two names lead to it.
        earlier = Model(800)
        runs = {"first": earlier}
        report, ways = advice_for(lambda: train(20, 8))
        assert ways[0] == [("delete", "earlier"), ("delete", "runs")], report
        del earlier, runs
        train(20, 8)

        # Its optimiser will take no more steps, so what that would need does not count.
        earlier = torch.optim.AdamW(Model(180).parameters())
        torch.autograd.backward([it.sum() for it in earlier.param_groups[0]["params"]])
        earlier.step()
        earlier.zero_grad()
        report, ways = advice_for(lambda: train(160, 1))
        assert ways[0] == [("delete", "earlier")], report
        del earlier
        train(160, 1)

        # A graph happens to be alive, but is not what fails.
        loss = Model(1)(batch(1)).sum()
        report, ways = advice_for(lambda: (loss, batch(2000)))
        assert ways[0] == [("pieces",)], report
    """
    outcome = torch.under_run(program(text), fresh=True)
    spill_bytes = json.loads(outcome.stdout.removesuffix("ok\n"))
    torch.under_run(program("train(300, 1)"), spill=f"{spill_bytes}B")


def test_a_step_that_meets_a_leak_is_not_blamed(torch):
    text = """
        def train_and_keep_outputs():
            model, outputs = Model(40), []
            optimizer = torch.optim.AdamW(model.parameters())
            model(batch(1)).sum().backward()
            while True:
                optimizer.step()
                outputs.append(batch(8))
        report, ways = advice_for(train_and_keep_outputs)
        assert "kept by local `outputs`" in report and "Whatever the batch" not in report, report
        assert ways[0] == [("free",)], report
    """
    torch.under_run(program(text), fresh=True)


def test_a_pass_in_an_optimisers_closure_is_not_taken_for_its_step(torch):
    text = """
        def train_as_lightning_does(batch_mib):
            model = Model(20)
            optimizer = torch.optim.AdamW(model.parameters())
            for size_mib in (1, batch_mib):
                optimizer.step(lambda: model(batch(size_mib)).sum().backward())
        report, ways = advice_for(lambda: train_as_lightning_does(32))
        assert ways[0] == [("smaller_batch",)], report
        train_as_lightning_does(16)
    """
    torch.under_run(program(text), fresh=True)


def test_a_model_that_lightning_has_taken_off_the_card_still_counts(torch):
    text = """
        library = {"__name__": "lightning.trainer", "__file__": "/site-packages/lightning.py"}
        source = "def fit(model, step):\\n try: step()\\n finally: model.cpu()"
        exec(source, library)
        def main():
            model = Model(30)
            optimizer = torch.optim.AdamW(model.parameters())
            library["fit"](model, lambda: optimizer.step(lambda: model(batch(3)).sum().backward()))
        report, ways = advice_for(main)
        assert "30.0 MiB parameters" in report, report
        assert ways[0] == [("lighter_optimizer",), ("smaller_batch",)], report
    """
    torch.under_run(program(text), fresh=True, limit="160MiB")


def test_an_evaluation_between_epochs_needs_no_graph(torch):
    text = """
        def fit(mode=torch.enable_grad, training_mib=1):
            model = Model(1).eval()
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(2):
                for _ in range(2):
                    model(batch(training_mib)).sum().backward()
                    optimizer.step()
                total = 0
                with mode():
                    for _ in range(20):
                        total += model(batch(2)).sum()
        report, ways = advice_for(fit)
        assert ways[0] == [("no_grad",)], report
        fit(torch.no_grad)

        report, ways = advice_for(lambda: fit(torch.no_grad, training_mib=32))
        assert ways[0] == [("smaller_batch",)] and "no_grad" not in report, report
    """
    torch.under_run(program(text), fresh=True)


def test_a_view_that_has_no_valid_graph_does_not_end_the_search(torch):
    torch.under_run("""
        from training import *
        gc.disable()
        model = Layer(MIB)
        with torch.no_grad():
            row = model.weight[:4]
            model.weight.zero_()
        cycle = [batch(8)]
        cycle.append(cycle)
        del cycle
        account = ebbtide.why()
        assert "a reference cycle" in str(account) and account["cards"][0]["roles"], account
    """)


def test_graphs_are_detached_only_where_no_backward_pass_needs_them(torch):
    text = """
        from training import *
        model = Model(1)
        def evaluate(keep=lambda loss: loss):
            losses = []
            for _ in range(20):
                losses.append(keep(model(batch(2)).sum()))
            return sum(losses)
        report, ways = advice_for(evaluate)
        assert ways == [[("detach", "losses")], [("no_grad",)]], report
        evaluate(torch.Tensor.detach)
        torch.no_grad()(evaluate)()
    """
    torch.under_run(text)
    torch.under_run(
        textwrap.dedent(text).partition("report,")[0]
        + "report, ways = advice_for(lambda: evaluate().backward())\n"
        + "assert ways[0] == [('smaller_batch',)] and 'etach' not in report, report"
    )


def test_a_growing_cache_of_keys_and_values_is_the_cause(torch):
    torch.under_run("""
        from training import *
        @torch.no_grad()
        def generate(tokens):
            model, past_key_values = Model(100), []
            for _ in range(tokens):
                past_key_values.append(model(batch(8)))
        report, ways = advice_for(lambda: generate(200))
        assert ways == [[("fewer_tokens",)]] and "cache of keys and values" in report, report
        generate(100)
    """)


def test_the_spill_for_a_model_that_is_being_loaded_covers_the_rest_of_it(torch):
    text = """
        from training import *
        model = torch.nn.ParameterList(torch.empty(5 * MIB) for _ in range(100))
        report, ways = advice_for(lambda: model.cuda())
        assert ways[-1][0][0] == "spill" and ways[-1][0][1] > 2000 * MIB, report
    """
    torch.under_run(text, limit="128MiB")


def test_a_dropped_model_that_refers_to_itself_is_a_cycle(torch):
    torch.under_run("""
        from training import *
        gc.disable()
        model = Model(200, layers=200)
        model.itself = [model]
        model(batch(1)).sum().backward()
        ebbtide.why()
        del model
        kept = [holder for line in lines() for holder in line["kept_by"]]
        assert {holder["kind"] for holder in kept} == {"cycle"}, kept
        assert sum(holder["kept_bytes"] for holder in kept) == 400 * MIB, kept
        assert "400.0 MiB  Run `gc.collect()`" in str(ebbtide.why())
        assert ebbtide.recover()["freed_bytes"] == 400 * MIB
    """)
