# Publishes the image, the chart and the kubectl plugin, for Linux on amd64 and arm64. See docs/install.md.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      # HOST/PATH, under which `sluice` and `charts/sluice` go.
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check the settings and the tag
        run: |
          : "${REGISTRY:?set the repository variable REGISTRY}"
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" Cargo.toml
          grep -Fx "version: $version" charts/sluice/Chart.yaml
          grep -Fx "appVersion: $version" charts/sluice/Chart.yaml
          echo "VERSION=$version" >> "$GITHUB_ENV"
      - run: rustup toolchain install && cargo xtask image --arch amd64,arm64
      - name: Pack the chart and the plugin
        run: |
          mkdir dist
          sed -i "s|repository: localhost/sluice|repository: $REGISTRY/sluice|" charts/sluice/values.yaml
          helm package charts/sluice --destination dist
          for arch in x86_64:amd64 aarch64:arm64; do
            cp "target/${arch%:*}-unknown-linux-gnu/release/sluice" kubectl-sluice
            tar -czf "dist/kubectl-sluice-$VERSION-linux-${arch#*:}.tar.gz" kubectl-sluice LICENSE-*
          done
          cd dist && sha256sum -- *gz > SHA256SUMS
      - name: Publish
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
          GH_TOKEN: ${{ github.token }}
        run: |
          for client in skopeo "helm registry"; do
            printenv REGISTRY_PASSWORD | $client login --username "$REGISTRY_USER" --password-stdin "${REGISTRY%%/*}"
          done
          skopeo copy --all oci-archive:target/release/sluice-image.tar "docker://$REGISTRY/sluice:$VERSION"
          helm push "dist/sluice-$VERSION.tgz" "oci://$REGISTRY/charts"
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
