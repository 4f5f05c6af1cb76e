"""Answers to the assignments: right ones that are not the project's, and wrong ones.

As a script, it grades each wrong answer, and prints those that got points.
"""

import functools
import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# For each part, a body that is written in another way than the project's.
OTHER_BODIES = {
    "the_mlp": """
        layers = OrderedDict(first=nn.Linear(width_in, width_hidden), relu=nn.ReLU(inplace=True))
        layers["second"] = nn.Linear(width_hidden, width_out)
        return nn.Sequential(layers)
    """,
    "average_pooling": """
        return torch.stack([row[keep].mean(0, dtype=torch.float32) for row, keep in zip(x, mask)])
    """,
    "a_temporal_block": """
        convolved = [self.conv(clip.T[None]) for clip in clips]
        joined = self.norm(torch.cat(convolved, dim=2))
        parts = joined.split([clip.shape[2] for clip in convolved], dim=2)
        return [nn.MaxPool1d(2)(part).relu()[0].T for part in parts]
    """,
    "the_adapter": """
        clips = list(map(repeat_edges, torch.split(x, lengths)))
        run = self.convolve_separately if len(self.branches) > 1 else self.branches[0]
        steps = [self.mlp(clip) for clip in run(clips)]
        SE = pad_sequence(steps, batch_first=True, padding_value=7.0)
        counts = torch.tensor([len(clip) for clip in steps], device=self.mlp[0].weight.device)
        return SE, torch.arange(SE.shape[1]) < counts[:, None]
    """,
    "the_mapper_in_the_network": """
        V = self.see(frames.to(self.log_tau.device))
        D_hat = self.psi_dm(V) if self.psi_dm else None
        D = D if self.config.descriptions else None
        streams = [x for x in (V, D if D_hat is None else D_hat) if x is not None]
        SE, mask = self.psi_ma(torch.hstack(streams), lengths=lengths)
        M = self.lm.get_encoder()(inputs_embeds=SE, attention_mask=mask.long())[0]
        return Output(D_hat=D_hat, SE=SE, M=M, mask=mask)
    """,
    "the_kl_variant": """
        each = F.kl_div(D_hat.log_softmax(-1), D.softmax(-1), reduction="none")
        return each.sum(-1) * D.size(-1)
    """,
    "equation_2": """
        each = kl_distances(D_hat, D) if kind == "kl" else (D_hat - D).norm(dim=1) ** 2
        T = torch.tensor(lengths)
        return (each / T.repeat_interleave(T)).sum() / len(T)
    """,
    "equation_5": """
        scores = F.cosine_similarity(M_tilde[:, None], L_tilde[None], dim=2) / tau
        return -(scores.log_softmax(0) + scores.log_softmax(1)).diagonal().mean() / 2
    """,
    "gathering_from_two_ranks": """
        ctx.rows = len(x)
        whole = x.new_zeros(dist.get_world_size(), *x.shape)
        whole[dist.get_rank()] = x
        dist.all_reduce(whole)
        return whole.flatten(0, 1)
    """,
    "the_gradient_of_gathering": """
        all_of_them = [torch.empty_like(grad) for _ in range(SIZE)]
        dist.all_gather(all_of_them, grad.contiguous())
        return sum(all_of_them)[RANK * ctx.rows : (RANK + 1) * ctx.rows]
    """,
    "lora": """
        z = x
        if self.training:
            z = x * (x.new_empty(x.shape).uniform_() >= self.dropout) / (1 - self.dropout)
        return self.W(x) + z @ (self.scale * self.B.weight @ self.A.weight).T
    """,
    "equation_7": """
        is_real = labels != IGNORE
        log_p = logits[is_real].float().log_softmax(-1)
        of_label = log_p.gather(1, labels[is_real][:, None])[:, 0]
        total = -((1 - smoothing) * of_label + smoothing * log_p.mean(-1)).sum()
        return total * SIZE / all_gather(torch.tensor([len(log_p)])).sum()
    """,
    "corpus_bleu": """
        c, r, rouge_sum, count = total[8:]
        penalty = min(1, np.exp(1 - r / c))
        precisions = total[:4] / total[4:8]
        scores = {f"bleu{n}": penalty * precisions[:n].prod() ** (1 / n) for n in range(1, 5)}
        return {name: 100 * x for name, x in (scores | {"rouge_l": rouge_sum / count}).items()}
    """,
    "rouge": """
        @functools.cache
        def longest(i, j):
            if i == 0 or j == 0:
                return 0
            if hypothesis[i - 1] == reference[j - 1]:
                return 1 + longest(i - 1, j - 1)
            return max(longest(i - 1, j), longest(i, j - 1))

        print("a line for debugging " * 10_000)
        common = longest(len(hypothesis), len(reference))
        return (1 + BETA**2) * common / (len(hypothesis) + BETA**2 * len(reference))
    """,
    "the_permutation_test": """
        def gaps(swapped):
            a = metrics(np.where(swapped, theirs, ours).sum(0))
            b = metrics(np.where(swapped, ours, theirs).sum(0))
            return {name: abs(a[name] - b[name]) for name in a}

        true = gaps(False)
        rng = np.random.RandomState(1)
        trials = [gaps(rng.rand(len(ours), 1) < 0.5) for _ in range(SAMPLES)]
        return {k: np.mean([True] + [trial[k] >= true[k] for trial in trials]) for k in true}
    """,
}

# What those bodies need beside them: a file, a text in it, and what takes its place.
OTHER_EDITS = [
    ("model.py", "import copy\n", "import copy\nfrom collections import OrderedDict\n"),
    (
        "model.py",
        "    def decode(",
        "    def see(self, frames):\n"
        "        return self.psi_vis(frames) if self.config.video else None\n\n"
        "    def decode(",
    ),
    ("finetune.py", "import torch\n", "import torch\nfrom support.ranks import SIZE, all_gather\n"),
]

# For each part, the mistakes that its page warns of: a text of the real file, and its replacement.
WRONG = {
    "the_mlp": {
        "no ReLU": ("nn.ReLU(),", ""),
        "no bias": ("(width_hidden, width_out),", "(width_hidden, width_out, bias=False),"),
    },
    "average_pooling": {
        "counts the padding": ("total / real_steps", "total / mask.shape[1]"),
        "adds the padding": (" * mask.unsqueeze(2)", ""),
        "keeps the type of x": ("(x.float() * mask", "(x * mask"),
        "in half precision": ("(x.float() * mask", "(x.half() * mask"),
    },
    "a_temporal_block": {
        "mean pooling": ("F.max_pool1d", "F.avg_pool1d"),
        "ReLU first": ("F.relu(self.norm(torch.cat(clips)))", "self.norm(torch.cat(clips).relu())"),
        "a norm a clip": (
            "self.norm(torch.cat(clips))",
            "torch.cat([*map(self.norm, clips)])",
        ),
        "padding": ("self.conv(clip.T).T", "self.conv(F.pad(clip.T, (2, 2))).T"),
    },
    "the_adapter": {
        "zeros for the edges": (
            "[repeat_edges(clip) for",
            "[F.pad(clip, (0, 0, 8, 8 + -len(clip) % 4)) for",
        ),
        "one branch always": ("len(self.branches) == 1", "True"),
        "no MLP": ("SE = self.mlp(", "SE = ("),
        "the mask inverted": ("return SE, mask", "return SE, ~mask"),
        "a mask of numbers": ("return SE, mask", "return SE, mask.float()"),
    },
    "the_mapper_in_the_network": {
        "D̂ first": ("torch.cat(features,", "torch.cat(features[::-1],"),
        "the true D": ("features.append(D_hat)", "features.append(D_hat if D is None else D)"),
        "D̂ detached for Eq. 2": ("(D_hat, SE,", "(D_hat if D_hat is None else D_hat.detach(), SE,"),
        "D̂ detached for Eq. 3": ("features.append(D_hat)", "features.append(D_hat.detach())"),
        "V detached for ψ_dm": ("self.psi_dm(V)", "self.psi_dm(V.detach())"),
        "D as D_hat": ("D_hat = None", "D_hat = D"),
        "D without descriptions": ("elif self.config.descriptions:", "elif D is not None:"),
        "no mask": ("inputs_embeds=SE, attention_mask=mask", "inputs_embeds=SE"),
    },
    "the_kl_variant": {
        "no C̄": ("D.shape[1] * divergences", "divergences"),
        "reversed": ("log_p.exp() * (log_p - log_q)", "log_q.exp() * (log_q - log_p)"),
        "an ε in the log": ("D_hat.log_softmax(dim=1)", "(D_hat.softmax(dim=1) + 1e-8).log()"),
        "over the frames": ("D_hat.log_softmax(dim=1)", "D_hat.log_softmax(dim=0)"),
    },
    "equation_2": {
        "a mean over C̄": ("square().sum(dim=1)", "square().mean(dim=1)"),
        "long clips count more": ("torch.stack(clip_means).mean()", "distances.mean()"),
        "no KL": ('kind == "kl"', "False"),
    },
    "equation_5": {
        "one direction": ("cross_entropy(logits.T, own)", "cross_entropy(logits, own)"),
        "a sum": ("sentence_to_clip) / 2", "sentence_to_clip)"),
        "no cosine": ("similarity(M_tilde, L_tilde) / tau", "M_tilde @ L_tilde.T / tau"),
        "τ detached": ("L_tilde) / tau", "L_tilde) / tau.detach()"),
    },
    "gathering_from_two_ranks": {
        "rank 1 first": ("cat(rows_by_rank)", "cat(rows_by_rank[::-1])"),
        "a column for one axis": ("cat(rows_by_rank)", "vstack(rows_by_rank)"),
        "stacked": ("cat(rows_by_rank)", "stack(rows_by_rank)"),
    },
    "the_gradient_of_gathering": {
        "its own loss alone": ("dist.all_reduce(total)", "pass"),
        "a mean": ("total.chunk(SIZE)[RANK]", "total.chunk(SIZE)[RANK] / SIZE"),
        "changes grad": ("grad.clone(memory_format=torch.contiguous_format)", "grad.contiguous()"),
    },
    "lora": {
        "no scale": ("self.scale * ", ""),
        "skipped in training": ("self.scale * ", "(not self.training) * self.scale * "),
        "no dropout": ("self.A(dropped)", "self.A(x)"),
        "dropout always": ("training=self.training", "training=True"),
        "another rate": ("p=self.dropout", "p=0.1"),
        "dropout for W too": ("self.W(x)", "self.W(dropped)"),
        "dropout after A": ("self.A(dropped)", "F.dropout(self.A(x), self.dropout, self.training)"),
        "dropout on the output": (
            "self.B(self.A(dropped))",
            "F.dropout(self.B(self.A(x)), self.dropout, self.training)",
        ),
    },
    "equation_7": {
        "counts the padding": ("(labels != IGNORE).sum()", "torch.tensor(labels.numel())"),
        "its own tokens": ("ranks.all_gather(tokens_here)", "tokens_here"),
        "all ranks' tokens": ("tokens_by_rank.float().mean()", "tokens_by_rank.sum()"),
        "no smoothing": ("label_smoothing=smoothing,", ""),
    },
    "corpus_bleu": {
        "no penalty": ("round(reference_length)", "round(hypothesis_length)"),
        "a penalty both ways": (
            "round(reference_length)",
            "round(hypothesis_length + abs(reference_length - hypothesis_length))",
        ),
        "from 0 to 1": ("= bleu.score", "= bleu.score / 100"),
        "a sum of ROUGE-L": ("rouge_sum / sentences", "rouge_sum"),
    },
    "rouge": {
        "F1": ("    longest = common[-1]\n", "    longest = common[-1]\n    BETA = 1\n"),
        "P for R": ("(recall + BETA**2 * precision)", "(precision + BETA**2 * recall)"),
        "divides by zero": ("if longest == 0:", "if False:"),
    },
    "the_permutation_test": {
        "one-sided": ("abs(first[name] - second[name])", "first[name] - second[name]"),
        "no 1 + at all": ("(1 + count) / (1 + SAMPLES)", "count / SAMPLES"),
        "no 1 + above": ("(1 + count) / (1 + SAMPLES)", "count / (1 + SAMPLES)"),
        "no 1 + below": ("(1 + count) / (1 + SAMPLES)", "(1 + count) / SAMPLES"),
        "larger, not as large": (">= observed[name] - 1e-9", "> observed[name]"),
        "unpaired": ("= theirs - ours", "= rng.permutation(theirs) - ours"),
    },
}


def wrong_answers_with_points(seed):
    sys.path[:0] = [str(ROOT), str(ROOT / "course")]
    import numpy as np
    from grade import Mistake, compare
    from grade_functions import replace_function
    from grade_parts import PARTS
    from grade_processes import NoAnswer, run

    importlib.import_module("finetune")  # once, and not in each answer's process

    def numbers(part, source):
        replace_function(part.file, part.function, source)
        return part.check(np.random.default_rng(seed))

    for part in PARTS:
        source = (ROOT / part.file).read_text("utf-8")
        right = run(functools.partial(numbers, part, source), ROOT, 60)
        for name, (old, new) in WRONG[part.name].items():
            assert source.count(old) == 1, old
            compile(source.replace(old, new), name, "exec")
            try:
                found = run(functools.partial(numbers, part, source.replace(old, new)), ROOT, 60)
                compare(found, right, part.tolerance)
            except (Mistake, NoAnswer) as error:
                print(f"{part.name}, {name}: {error}", file=sys.stderr)
            else:
                print(f"{part.name}, {name}")


if __name__ == "__main__":
    wrong_answers_with_points(seed=int(sys.argv[1]))
