"""The search's GLM kernels: row losses and their derivatives."""
