"""Image sources for overlay. Each maps a random generator to one (3, image_size, image_size) uint8 image."""

import warnings
from pathlib import Path

import numpy as np

from lit_srm.errors import UserError, require
from lit_srm.formatting import format_count
from lit_srm.media_files import IMAGE_SUFFIXES, list_files, read_image

# The images of a directory up to this size are cached, because each is sampled many times.
_MAX_CACHED_FILE_COUNT = 1024


class ProceduralImageSource:
    """Dead leaves and 1/f noise, the two classic models of natural images' statistics."""

    description = "generated"

    def __init__(self, image_size: int) -> None:
        self.image_size = image_size

    def sample_image(self, rng: np.random.Generator) -> np.ndarray:
        # Each image has its own tint and saturation, as natural scenes do.
        tint, saturation = rng.normal(0.45, 0.1) + rng.normal(0, 0.08, (3, 1, 1)), rng.uniform(0.1, 0.8)
        shading = rng.uniform(0.02, 0.25) * self._generate_pink_noise(rng)
        field = (
            shading + self._generate_dead_leaves(rng) if rng.random() < 0.75 else 0.22 * self._generate_pink_noise(rng)
        )
        return (255 * np.clip(tint + field[:1] + saturation * field[1:], 0, 1)).astype(np.uint8)

    def _generate_pink_noise(self, rng: np.random.Generator) -> np.ndarray:
        """Return four channels of unit variance: brightness, and each color's deviation from it."""
        frequency = np.hypot(np.fft.fftfreq(self.image_size)[:, None], np.fft.rfftfreq(self.image_size))
        frequency[0, 0] = np.inf
        white_noise = rng.standard_normal((4, *frequency.shape, 2)).view(complex)[..., 0]
        noise = np.fft.irfft2(white_noise / frequency, (self.image_size, self.image_size))
        return noise / noise.std()

    def _generate_dead_leaves(self, rng: np.random.Generator, leaf_count: int = 250) -> np.ndarray:
        """Return four channels of overlapping discs. Radii with density r⁻³ make the image scale-invariant."""
        image_size = self.image_size
        min_radius, max_radius = image_size / 30, image_size / 2
        radii = rng.uniform(max_radius**-2, min_radius**-2, leaf_count) ** -0.5
        top_leaf_indices, pixels = np.zeros((image_size, image_size), dtype=int), np.arange(image_size)
        centers = rng.uniform(0, image_size, (2, leaf_count))
        squared_dy, squared_dx = (pixels - centers[..., None]) ** 2
        for leaf, (y, radius) in enumerate(zip(centers[0], radii, strict=True)):
            rows = slice(max(0, int(y - radius)), int(y + radius) + 1)
            top_leaf_indices[rows][squared_dy[leaf, rows, None] + squared_dx[leaf] < radius**2] = leaf
        return rng.normal(0, 0.2, (4, leaf_count))[:, top_leaf_indices]


class DirectoryImageSource:
    """The image files in a directory tree. A file that cannot be decoded is skipped with a warning."""

    def __init__(self, directory: Path, image_size: int) -> None:
        self.directory, self.image_size = directory.expanduser().resolve(), image_size
        self.files = list_files(self.directory, IMAGE_SUFFIXES, "augment.overlay.pictures")
        require(
            bool(self.files),
            f"augment.overlay.pictures: {self.directory} contains no image files ({', '.join(IMAGE_SUFFIXES)})",
        )
        self.description = f"{self.directory} ({format_count(len(self.files), 'file')})"
        self._unreadable: set[str] = set()
        self._cache: dict[str, np.ndarray] = {}

    def sample_image(self, rng: np.random.Generator) -> np.ndarray:
        start_index, errors = rng.integers(len(self.files)), []
        for offset in range(len(self.files)):
            file = self.files[(start_index + offset) % len(self.files)]
            if file in self._unreadable:
                continue
            cached = self._cache.get(file)
            try:
                image = read_image(file, self.image_size, crops_center=True) if cached is None else cached
            except UserError as error:
                self._unreadable.add(file)
                errors.append(str(error))
                continue
            if errors:
                warnings.warn(f"overlay skips unreadable image files: {'; '.join(errors)}", stacklevel=1)
            if len(self.files) <= _MAX_CACHED_FILE_COUNT:
                self._cache[file] = image
            return image
        raise UserError(
            "; ".join([f"none of the {len(self.files)} image files in {self.directory} can be read", *errors[:1]])
        )
