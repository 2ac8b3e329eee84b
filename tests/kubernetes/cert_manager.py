"""Stands in for cert-manager: its self-signed and CA issuers, and its CA injector.

It is written from cert-manager's source, and has its defaults: RSA keys of 2,048 bits, in PKCS #1.
"""

import base64
import json

from cluster import STATE, create, define_kinds, get, kubectl, run

FOLDER = STATE / "cert-manager"
DEFAULT_USAGES = ["digital signature", "key encipherment"]
KEY_USAGES = {"digital signature": "digitalSignature", "key encipherment": "keyEncipherment"}
EXTENDED_USAGES = {"server auth": "serverAuth", "client auth": "clientAuth"}


def install():
    FOLDER.mkdir()
    (FOLDER / "no-extensions.cnf").touch()
    define_kinds("cert-manager.io/v1", "Namespaced", Issuer="issuers", Certificate="certificates")


def reconcile(namespace):
    """Fills the Secret of each Certificate, and injects the authority into the webhooks."""
    certificates = [it["spec"] for it in get(f"-n {namespace} certificates")["items"]]
    # An authority comes before what it signs.
    for spec in sorted(certificates, key=lambda spec: not spec.get("isCA")):
        issuer = get(f"-n {namespace} issuer {spec['issuerRef']['name']}")["spec"]
        authority = spec["secretName"] if "selfSigned" in issuer else issuer["ca"]["secretName"]
        sign(spec, authority)
        files = {
            "ca.crt": f"{authority}.crt",
            "tls.crt": f"{spec['secretName']}.crt",
            "tls.key": f"{spec['secretName']}.key",
        }
        data = {
            key: base64.b64encode((FOLDER / it).read_bytes()).decode() for key, it in files.items()
        }
        metadata = {"name": spec["secretName"], "namespace": namespace}
        header = {"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls"}
        create(header | {"metadata": metadata, "data": data})
    for configuration in get("mutatingwebhookconfigurations")["items"]:
        inject_authority(configuration)


def sign(spec, authority):
    stem = FOLDER / spec["secretName"]
    run("openssl", "genrsa", "-traditional", "-out", f"{stem}.key", 2048)
    command = f"""openssl req -x509 -config {FOLDER}/no-extensions.cnf -key {stem}.key
        -subj /CN={spec["commonName"]} -out {stem}.crt""".split()
    if authority != spec["secretName"]:
        command += ["-CA", FOLDER / f"{authority}.crt", "-CAkey", FOLDER / f"{authority}.key"]
    for name, values in extensions(spec).items():
        if values:
            command += ["-addext", f"{name}={','.join(values)}"]
    run(*command)


def extensions(spec):
    usages = spec.get("usages", DEFAULT_USAGES)
    is_authority = spec.get("isCA", False)
    key_usages = [KEY_USAGES[usage] for usage in usages if usage not in EXTENDED_USAGES]
    names = [f"DNS:{name}" for name in spec.get("dnsNames", [])]
    addresses = [f"IP:{address}" for address in spec.get("ipAddresses", [])]
    return {
        "basicConstraints": ["critical", "CA:TRUE" if is_authority else "CA:FALSE"],
        "keyUsage": ["critical", *key_usages, *(["keyCertSign"] if is_authority else [])],
        "extendedKeyUsage": [EXTENDED_USAGES[it] for it in usages if it in EXTENDED_USAGES],
        "subjectAltName": names + addresses,
    }


def inject_authority(configuration):
    source = configuration["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
    namespace, name = source.split("/")
    secret = get(f"-n {namespace} certificate {name}")["spec"]["secretName"]
    authority = get(f"-n {namespace} secret {secret}")["data"]["ca.crt"]
    for webhook in configuration["webhooks"]:
        webhook["clientConfig"]["caBundle"] = authority
    kubectl("replace --field-manager=cainjector -f -", stdin=json.dumps(configuration))
