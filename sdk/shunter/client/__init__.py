"""`TrainerClient`, with the names and signatures of Kubeflow's SDK."""
