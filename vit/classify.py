"""Classifies image files with a saved model: a line of path, class and probability for each."""

from collections.abc import Sequence
from pathlib import Path

from . import cli, processes
from .checkpoints import load_checkpoint, restore_model
from .data.images import read_image
from .metrics import predict_probabilities


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.create_parser(__doc__, data=False)
    parser.add_argument("run", type=Path, help="a run directory or its checkpoint file")
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument(
        "--invert",
        action="store_true",
        help="invert the pixels, for dark drawings on a light background: MNIST is light on dark",
    )
    arguments = parser.parse_args(argv)
    with cli.exit_on_input_error(), processes.init_process_group(arguments.device) as device:
        checkpoint = load_checkpoint(arguments.run)
        model, settings = restore_model(checkpoint, device)
        for path in arguments.images:
            image = read_image(
                path, checkpoint["channels"], settings.image_size, checkpoint["pixel_ranges"]
            )
            image = 255 - image if arguments.invert else image
            probabilities = predict_probabilities(model, settings, image[None].to(device))[0]
            class_name = checkpoint["classes"][int(probabilities.argmax())]
            print(f"{path}\t{class_name}\t{probabilities.max():.4f}")


if __name__ == "__main__":
    main()
