"""Other tools' lists of machines, which their own tools read too."""

ANSIBLE_INI = """\
lone.example:2200
box-[a:c] ansible_user=box
[gpu]
g[01:05:2]-[1:2]:2222 ansible_host="{{ inventory_hostname }}.lab"
box-b ansible_ssh_private_key_file="my key"  # a comment
[cpu]
c[:1] port=8080 ansible_password=hunter2
box-[b:f:4]
[lab:children]
gpu
[lab:vars]
ansible_user=lab
ansible_port = 2022
ansible_python_interpreter=/usr/bin/env python3
[gpu:vars]
ansible_user=gpu
ansible_ssh_common_args='-o ProxyJump=me@gate:23 -o StrictHostKeyChecking=no'
[cpu:vars]
ansible_user=cpu
[late]
c0
c1
[late:vars]
ansible_user=late
[early]
c1
[early:vars]
ansible_group_priority=5
ansible_user=early
[all:vars]
ansible_user=all
"""
ANSIBLE_YAML = """\
# The lab.
all:
  vars: {ansible_user: all}
  hosts:
    lone.example:2200:
    here: {ansible_connection: local}
  children:
    lab:
      vars: {ansible_user: lab, ansible_port: 2022}
      children:
        gpu:
          hosts:
            g[01:03:2]:
              ansible_host: 192.0.2.1
          vars:
            ansible_user: gpu
            ansible_ssh_common_args: -o ProxyCommand="ssh -W %h:%p -q -p 23 me@gate"
cpu:
  hosts: box-[a:b]
"""
OPEN_MPI = """\
n1 slots=2 max_slots=8  // a comment
/* n7
n8 */
n2 count=3
n3 cpu-max=2
n4
n4
n5 slots=0
n6 slots=1 username=bo # another
"""
MPICH = "n1:3\nn2\nn1:2 # again\nn3:4 user=bo\n"
PARALLEL = "# logins\n2/ssh -p 2200 ana@n1,3/n2\n@gpu+fast/5/n3:2222\n"
