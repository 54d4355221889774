"""A sweep's outputs in a bucket."""


def test_skip_existing_finds_the_objects_of_each_point(client, s3):
    s3.put({"in/a.txt": "a", "out/lr=0p1/a.txt": "earlier"})
    s3.run(client, grid={"lr": "0.1,0.2"}, skip_existing=True)
    assert s3.contents() == {"lr=0p1/a.txt": "earlier", "lr=0p2/a.txt": "A"}
