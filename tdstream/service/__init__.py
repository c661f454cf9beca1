"""Transport and durability around the models: client, writer, learner and policy improvement."""
