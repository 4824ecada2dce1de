"""One of two processes with two devices each. Arguments: the coordinator's address, and a rank."""

import sys

import jax


def main(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    # These create arrays, which must wait until the processes have joined.
    import optax_discriminative as od
    from tests.catalogue import TRANSFORMATIONS
    from tests.helpers import assert_close, sample_gradients, train_steps
    from tests.sharding import PARAMS, STACKED, get_fsdp_spec, make_mesh, shard_tree

    def check(name, run):
        expected = jax.device_get(run(PARAMS, sample_gradients(PARAMS, 2)))
        result = run(*shard_tree((PARAMS, sample_gradients(PARAMS, 2)), make_mesh(), get_fsdp_spec))
        for leaf, full in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
            assert not leaf.is_fully_addressable
            for shard in leaf.addressable_shards:
                assert_close(shard.data, full[shard.index])
        print(name, "is right", flush=True)

    def resume(params, grads):
        old, new = (
            od.finetune(0.1, frozen=f, stacked=STACKED) for f in (["head", "blocks/0"], None)
        )
        params, state = train_steps(old, params, grads)
        state = od.rescale(od.migrate_state(state, new, params), lr_scale=0.5)
        return train_steps(new, params, grads, state)[0]

    for name, make in TRANSFORMATIONS.items():
        check(
            name,
            lambda params, grads, make=make: train_steps(make(stacked=STACKED), params, grads)[0],
        )
    check("resuming", resume)


if __name__ == "__main__":
    main(*sys.argv[1:])
