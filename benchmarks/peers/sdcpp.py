"""stable-diffusion.cpp in q8_0. It reads the diffusers folder, and quantizes it as it loads."""

import os
import time

from stable_diffusion_cpp import StableDiffusion

from bytefusion.workflows.bench.trial import Drawing, take_turn


def load(work):
    image = work.image
    model = StableDiffusion(
        work.model,
        # Unless this is named apart, it takes the folder for Stable Diffusion 1.
        clip_g_path=f"{work.model}/text_encoder_2/model.safetensors",
        wtype="q8_0",
        n_threads=len(os.sched_getaffinity(0)),
        vae_decode_only=True,
        **work.options,
    )

    def draw(steps):
        marks = []  # its only clock is a call before the first step, and one after each
        start = time.perf_counter()
        model.generate_image(
            work.prompt,
            width=image["width"],
            height=image["height"],
            cfg_scale=max(image["guidance_scale"], 1),
            sample_method="euler",
            sample_steps=steps,
            progress_callback=lambda step, *_: marks.append((step, time.perf_counter())),
        )
        end, last = time.perf_counter(), marks[-1][1]
        first = next(when for step, when in reversed(marks) if step == 0)
        seconds = {"CLIP": first - start, "UNet": last - first, "VAE-Dec": end - last}
        return Drawing({row: 1000 * value for row, value in seconds.items()}, steps)

    return draw


if __name__ == "__main__":
    take_turn(load)
