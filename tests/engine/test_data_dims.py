def test_the_training_set_describes_the_data_of_a_config_that_does_not(experiment):
    experiment.run("del extern_data")
    assert experiment.weights("model.001")["output/W"].shape == (3, 4)
