"""Training a policy on rollouts of a world model that is refitted online."""
