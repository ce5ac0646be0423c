"""`stqla sample`: continue a prompt, or list the words likeliest to come next."""

from argparse import ArgumentParser, Namespace

from stqla.training import generate, likeliest_words, load_model


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a folder that `stqla train` wrote")
    add("--prompt", default="", metavar="TEXT", help="the text to continue")
    add("--length", type=int, default=400, metavar="N", help="tokens to add (default 400)")
    about = "1 samples the model as it is, and 0 takes the likeliest token (default 0.8)"
    add("--temperature", type=float, default=0.8, metavar="T", help=about)
    add("--seed", type=int, metavar="N", help="makes the sample repeatable")
    add("--top", type=int, metavar="N", help="list the N likeliest next words instead")


def run(args: Namespace) -> int:
    model = load_model(args.folder)
    if args.top is None:
        print(generate(model, args.prompt, args.length, args.temperature, args.seed))
    else:
        for word, chance in likeliest_words(model, args.prompt, args.top, args.seed):
            print(f"{chance:7.2%}  {word}")
    return 0
