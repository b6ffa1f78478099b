#!/usr/bin/env bash
# Makes a local stand-in for a "python:3.11-slim" image (Debian 12, python3, pip, venv) out of
# Debian packages, for machines that reach no container registry. Needs root.
#
#   base-image.sh                              make localhost/python-base:local, unless it exists
#   base-image.sh build TAG OUT.tar ARG...     build a Dockerfile on that base (it is passed as the
#                                              build argument BASE_IMAGE) and save it for
#                                              "cluster.sh load"; the ARGs go to "buildah build"
#   base-image.sh layers ARG...                the same, but only keep the layers for a later build
#
# Example: base-image.sh build example/app:dev /tmp/app.tar -f docker/Dockerfile .
#
# K8S_IMAGE_DIR holds buildah's storage. Remove that folder to start again.
set -euo pipefail

STORE=$(realpath -m "${K8S_IMAGE_DIR:-/var/tmp/k8s-local/images}")
BASE=localhost/python-base:local
CA_BUNDLE=/etc/ssl/certs/ca-certificates.crt

# A private mount namespace keeps the storage driver's mounts off the machine.
if [[ -z ${K8S_IMAGE_UNSHARED:-} ]]; then
    K8S_IMAGE_UNSHARED=1 exec unshare --mount -- bash "${BASH_SOURCE[0]}" "$@"
fi

buildah() { command buildah --root "$STORE/root" --runroot "$STORE/run" --storage-driver overlay "$@"; }

make_base() {
    mkdir -p "$STORE"
    if buildah inspect --type image "$BASE" >/dev/null 2>&1; then return; fi
    local container rootfs=$STORE/rootfs.tar
    # The last hook lets "pip install" work outside a venv, as it does in the official Python images.
    # The hook folder spares the usrmerge package, which brings 45 MB of Perl.
    # shellcheck disable=SC2016
    mmdebstrap --quiet --variant=apt --hook-dir=/usr/share/mmdebstrap/hooks/merged-usr \
        --include=python3,python3-pip,python3-venv,python-is-python3,ca-certificates,netbase,passwd \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt=force-unsafe-io \
        --customize-hook='rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED' \
        bookworm "$rootfs" </dev/null
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$rootfs" /
    buildah config --cmd python3 --env LANG=C.UTF-8 \
        --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm "$container" "$BASE" >/dev/null
    rm "$rootfs"
}

layers() {
    # --isolation chroot: RUN steps use the machine's network as it is, so buildah adds no bridge or
    # firewall rule. The CA bundle is lent to RUN steps only, so that pip trusts what the machine does.
    buildah build --layers --pull-never --isolation chroot --network host \
        --volume "$CA_BUNDLE:$CA_BUNDLE:ro" --build-arg "BASE_IMAGE=$BASE" "$@"
}

build() {
    local tag=$1 out=$2
    layers --iidfile "$STORE/id.$$" "${@:3}"
    rm -f "$out" # buildah will not write over an archive
    buildah push --quiet "$(<"$STORE/id.$$")" "docker-archive:$out:$tag"
    rm "$STORE/id.$$"
}

case ${1:-} in
    "") make_base; echo "$BASE" ;;
    build) (($# >= 4)) || { echo "usage: $0 build TAG OUT.tar ARG..." >&2; exit 2; }
        shift; make_base; build "$@" ;;
    layers) shift; make_base; layers "$@" ;;
    *) echo "usage: $0 [build TAG OUT.tar ARG... | layers ARG...]" >&2; exit 2 ;;
esac
