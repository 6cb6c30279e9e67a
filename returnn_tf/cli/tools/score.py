"""Score hypotheses against references: word and character error rates with their alignments, and BLEU."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from returnn_tf.cli.tools.common import position, run
from returnn_tf.scoring import report
from returnn_tf.scoring.files import FORMATS, read_hypotheses, read_text_file
from returnn_tf.scoring.matching import match

__all__ = ["main"]

_BLEU_TOKENIZERS = "13a", "intl", "zh", "char", "none"  # sacrebleu's others need further packages, or download a model


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    add = parser.add_argument
    add("--refs", required=True, metavar="PATH", help="a corpus, Kaldi's `text`, or a line for each reference")
    add("--hyps", required=True, metavar="FILE", help="the output of a search or of transcribe, or Kaldi's `text`")
    add("--refs-format", choices=FORMATS, help="needed only where the content does not tell it")
    add("--hyps-format", choices=FORMATS, help="likewise")
    add("--layer", metavar="NAME", help="the one to score, of a search with several output layers")
    add("--ignore-case", action="store_true", help="compare in lower case")
    add("--ignore-punctuation", action="store_true", help="compare without punctuation")
    add("--ignore-spaces", action="store_true", help="count no spaces in the CER, as is usual for Chinese or Japanese")
    add("--allow-missing", action="store_true", help="count the words of a reference without a hypothesis as deleted")
    add("--allow-extra", action="store_true", help="leave out the hypotheses that have no reference")
    add("--confusions", type=position, default=10, metavar="N", help="list so many of each kind (default: 10)")
    add("--alignments", type=position, default=5, metavar="N", help="show the N with the most errors (default: 5)")
    add("--seed", type=position, default=0, help="of the bootstrap (default: 0)")
    add("--bleu-tokenizer", choices=_BLEU_TOKENIZERS, default="13a", help="sacrebleu's (default: 13a)")
    add("--json", action="store_true", help="print JSON with all alignments, and nothing else, to stdout")
    return run(parser, _score, words)


def _score(arguments: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):
        matching = match(
            read_text_file(arguments.refs, arguments.refs_format),
            read_hypotheses(arguments.hyps, arguments.hyps_format, arguments.layer),
            allow_missing=arguments.allow_missing,
            allow_extra=arguments.allow_extra,
        )
        result = report.score(
            matching,
            ignore_case=arguments.ignore_case,
            ignore_punctuation=arguments.ignore_punctuation,
            ignore_spaces=arguments.ignore_spaces,
            seed=arguments.seed,
            bleu_tokenizer=arguments.bleu_tokenizer,
        )
    if arguments.json:
        print(json.dumps(result))
    else:
        print(report.as_text(result, num_confusions=arguments.confusions, num_alignments=arguments.alignments))
