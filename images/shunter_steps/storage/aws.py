"""Builds an S3 client from one store's `Credentials`, where botocore would read the environment."""

import os
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from botocore import UNSIGNED
from botocore import credentials as providers
from botocore.config import Config
from botocore.configprovider import BOTOCORE_DEFAUT_SESSION_VARIABLES
from botocore.session import Session

from shunter_steps.core.step import StepError
from shunter_steps.storage.credentials import Credentials

CREDENTIALS_FIX = (
    "give the step a service account with an AWS role, or a Secret with "
    "ACCESS_KEY_ID and SECRET_ACCESS_KEY"
)
_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


def s3_client(variables: Credentials, ca_bundle: str | None) -> Any:
    """Use Kubeflow's variables where they are set, and AWS's default chain otherwise."""
    session = _Session(variables)
    if region := variables.first("REGION", "AWS_REGION"):
        session.set_config_variable("region", region)
    if ca_bundle:
        session.set_config_variable("ca_bundle", ca_bundle)
    _add_providers(session, variables)
    credentials = session.get_credentials()
    if role := variables.first("ROLE_ARN"):
        if credentials is None:
            raise StepError(f"ROLE_ARN is set, but no credentials assume it; {CREDENTIALS_FIX}")
        fetcher = providers.AssumeRoleCredentialFetcher(session.create_client, credentials, role)
        # A large transfer outlasts one set of temporary keys, and botocore has no public setter.
        session._credentials = providers.DeferredRefreshableCredentials(  # type: ignore[attr-defined]
            fetcher.fetch_credentials, "assume-role"
        )
    config = Config(
        signature_version=None if credentials else UNSIGNED,  # a public bucket needs none
        retries={"total_max_attempts": 1},  # the store retries each request, and logs that
        connect_timeout=15,
        max_pool_connections=40,
    )
    endpoint = variables.first("ENDPOINT")
    url = endpoint if not endpoint or "://" in endpoint else f"https://{endpoint}"
    return session.create_client("s3", endpoint_url=url, config=config)


class _Session(Session):
    """A botocore session whose clients, those for STS included, follow the store's variables."""

    def __init__(self, variables: Credentials) -> None:
        super().__init__()
        self._variables = variables
        for setting, (_, names, _, convert) in BOTOCORE_DEFAUT_SESSION_VARIABLES.items():
            for name in [names] if isinstance(names, str) else names or []:
                if variables.get(name) and variables[name] != os.environ.get(name):
                    self.set_config_variable(setting, (convert or str)(variables[name]))

    def create_client(self, service: str, **options: Any) -> Any:  # type: ignore[override]
        variables = self._variables
        if not self.get_config_variable("ignore_configured_endpoint_urls"):
            configured = variables.first(f"AWS_ENDPOINT_URL_{service.upper()}", "AWS_ENDPOINT_URL")
            options["endpoint_url"] = options.get("endpoint_url") or configured
        # The endpoint may also come from the region or a profile, so ask a first client for it.
        endpoint = urlsplit(super().create_client(service, **options).meta.endpoint_url)
        settings: dict[str, Any] = {}
        named = variables.proxy_variables()
        if named or getproxies_environment():  # otherwise the system's settings apply, on macOS
            proxies = {name.lower().removesuffix("_proxy"): url for name, url in named.items()}
            proxies = {scheme: url for scheme, url in proxies.items() if url}
            bypass = proxy_bypass_environment(endpoint.netloc, proxies)
            settings["proxies"] = {} if bypass else proxies
        if not (endpoint.hostname or "").endswith(_AWS_DOMAINS):
            # GCS and many other S3-compatible stores reject botocore's default CRC32 checksums.
            for name in _CHECKSUM_SETTINGS:
                if not (variables.first(f"AWS_{name.upper()}") or name in self.get_scoped_config()):
                    settings[name] = "when_required"
        options["config"] = (options.get("config") or Config()).merge(Config(**settings))
        return super().create_client(service, **options)


def _add_providers(session: Session, variables: Credentials) -> None:
    """Let the credential chain see the store's variables: keys, IRSA and EKS Pod Identity."""
    key, secret = variables.first("ACCESS_KEY_ID"), variables.first("SECRET_ACCESS_KEY")
    if key and secret:
        session.set_credentials(key, secret)
    elif key or secret:
        raise StepError("only one of ACCESS_KEY_ID and SECRET_ACCESS_KEY is set; set both")
    names = ("role_arn", "role_session_name", "web_identity_token_file")
    profile = {name: variables.first(f"AWS_{name.upper()}") for name in names}
    web_identity = providers.AssumeRoleWithWebIdentityProvider(
        lambda: {"profiles": {"": profile}}, session.create_client, "", disable_env_vars=True
    )
    chain = session.get_component("credential_provider")
    chain.insert_before("assume-role-with-web-identity", web_identity)
    chain.insert_before("container-role", providers.ContainerProvider(variables))
    chain.remove("env")
    chain.providers.insert(0, providers.EnvProvider(variables))
    if variables.is_true("AWS_EC2_METADATA_DISABLED"):
        chain.remove("iam-role")
