"""A small catalog in the layout of the public one, where each cloud has its own columns. The prices are made up."""

_INFO = "\"{'Gpus': [{'Name': 'A100', 'MemoryInfo': {'SizeInMiB': 80}}], 'TotalGpuMemoryInMiB': 80}\""
FILES = {
    "aws": f"""InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,SpotPrice,Region,\
AvailabilityZone,Arch
m5.large,,,2.0,8.0,,0.1,0.03,us-east-1,use1-az1,x86_64
m5.large,,,2.0,8.0,,0.1,0.031,us-east-1,use1-az2,x86_64
m5.large,,,2.0,8.0,,0.11,0.04,eu-west-1,euw1-az1,x86_64
m6g.large,,,2.0,8.0,,0.07,,us-east-1,use1-az1,arm64
t3.large,,,2.0,8.0,,0.08,,us-east-1,use1-az1,x86_64
m1.small,,,1.0,1.7,,0.044,,us-east-1,use1-az1,x86_64
t3.nano,,,2.0,0.5,,0.005,,us-east-1,use1-az1,x86_64
g4dn.xlarge,T4,1.0,4.0,16.0,,0.52,,ap-south-1,aps1-az1,x86_64
g4dn.xlarge,T4,1.0,4.0,16.0,,0.521,,eu-north-1,eun1-az1,x86_64
g4dn.xlarge,T4,1.0,4.0,16.0,,0.526,,us-east-1,use1-az1,x86_64
p3.2xlarge,V100,1.0,8.0,61.0,,3.06,,us-east-1,use1-az1,x86_64
p4d.24xlarge,A100,8.0,96.0,1152.0,{_INFO},32.0,,eu-west-1,euw1-az1,x86_64
p5.48xlarge,H100,8.0,192.0,2048.0,{_INFO},,20.0,us-east-1,use1-az1,x86_64
""",
    "gcp": """InstanceType,vCPUs,MemoryGiB,AcceleratorName,AcceleratorCount,GpuInfo,Region,\
AvailabilityZone,Price,SpotPrice
n2-standard-2,2.0,8.0,,,,us-central1,us-central1-a,0.12,0.03
n2-standard-2,2.0,8.0,,,,us-central1,us-central1-b,0.12,0.031
n2-standard-2,2.0,8.0,,,,europe-west4,europe-west4-a,0.13,0.04
a2-highgpu-1g,12.0,85.0,,,,europe-west4,europe-west4-a,0.75,0.3
n1-standard-4,4.0,15.0,,,,asia-east1,asia-east1-a,0.25,
n1-standard-4,4.0,15.0,,,,us-central1,us-central1-a,0.26,
,,,T4,1,T4,us-central1,us-central1-a,0.25,0.1
,,,A100,1,A100,europe-west4,europe-west4-a,3.0,1.0
,,,T4,1,T4,asia-east1,asia-east1-a,0.25,0.1
,,,tpu-v6e-8,1,tpu-v6e-8,us-central1,us-central1-a,21.6,700.0
,,,tpu-v6e-16,1,tpu-v6e-16,us-central1,us-central1-a,43.2,700.0
""",
    "azure": """InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,SpotPrice,Region,Generation
Standard_D2as_v5,,,2,8,,0.14,0.03,eastus,V2
Standard_D2as_v5,,,2,8,,0.15,0.031,westus2,V2
Standard_D2as_v5,,,2,8,,0.16,0.04,westeurope,V2
Standard_NC4as_T4_v3,T4,1,4,28,,0.52,,brazilsouth,V2
Standard_NC4as_T4_v3,T4,1,4,28,,0.526,,eastus,V2
Standard_ND96asr_v4,A100,8,96,900,,36,9,eastus,V2
""",
    "lambda": f"""InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Price,Region,GpuInfo,SpotPrice
cpu_4x_general,,,4.0,16.0,0.2,us-east-1,,
cpu_4x_general,,,4.0,16.0,0.201,us-west-1,,
cpu_4x_general,,,4.0,16.0,0.202,europe-central-1,,
gpu_1x_a100,A100,1.0,30.0,200.0,1.29,us-east-1,{_INFO},
""",
    "runpod": f"""InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Region,SpotPrice,Price,\
AvailabilityZone,GpuInfo
1x_A100-80GB_SECURE,A100-80GB,1.0,8.0,117.0,US,0.82,1.39,US-KS-2,{_INFO}
1x_A100-80GB_SECURE,A100-80GB,1.0,8.0,117.0,US,0.82,1.39,US-TX-3,{_INFO}
1x_A100-80GB_SECURE,A100-80GB,1.0,8.0,117.0,RO,0.83,1.4,EU-RO-1,{_INFO}
""",
}


def write(folder):
    for cloud, text in FILES.items():
        (folder / cloud).mkdir(parents=True)
        (folder / cloud / "vms.csv").write_text(text)
    return folder
