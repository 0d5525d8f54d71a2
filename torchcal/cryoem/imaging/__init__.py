"""From particle images to sums and fits in each voxel."""
